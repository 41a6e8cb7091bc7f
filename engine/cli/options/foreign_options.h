/* What other trainers, chiefly axolotl and TRL, call our options. Their keys are never obeyed,
 * because few mean exactly the same: each has a hint that says what to write instead. */
#pragma once

/* For a name, with '-' or '_', that is not ours. NULL if it is not theirs either. */
const char *foreign_name_hint(const char *name);
/* For an option that shares its name with a key of theirs, if the value is of their kind; otherwise
 * NULL. A list is given as "[]". */
const char *foreign_value_hint(const char *option, const char *value);
