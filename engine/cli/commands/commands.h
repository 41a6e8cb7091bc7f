/* The sub-commands. Each returns its status, and may set an exit status other than the one that
 * the status implies. */
#pragma once

#include "engine/cli/options/options.h"

Status command_prepare(const Options *options, int *exit_status);
Status command_train(const Options *options, int *exit_status);
Status command_plan(const Options *options, int *exit_status);
Status command_eval(const Options *options, int *exit_status);
Status command_generate(const Options *options, int *exit_status);
Status command_export(const Options *options, int *exit_status);
Status command_inspect(const Options *options, int *exit_status);
Status command_doctor(const Options *options, int *exit_status);
