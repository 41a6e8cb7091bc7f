/* object.name and object[key], as Jinja's immutable sandbox gives them. The first prefers a method
 * to an item, and the second an item. A method that changes its object is undefined, and so is
 * Python's machinery, whose names begin with two underscores. A loop's members are the evaluator's.
 */
#pragma once

#include "data/chat/jinja/library/builtin.h"

/* Whether a dict has a method of this name; if not, object.name is object[name] for a dict. */
bool member_is_dict_method(const String *name);

Status member_attribute(Heap *heap, Object object, Object name, Object *member);
Status member_item(Heap *heap, Object object, Object key, Object *member);
