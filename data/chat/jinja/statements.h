/* Runs a template's statements. */
#pragma once

#include "data/chat/jinja/machine.h"

/* Takes a machine that has only its heap and its globals. */
Status statements_run(Machine *machine, const Node *root, Builder *output);
