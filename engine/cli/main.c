/* tessera COMMAND [FLAGS]: finds the command, parses its options, and prints its failure, once. */
#include <limits.h>
#include <string.h>

#include "base/host/host.h"
#include "base/log.h"
#include "bucket/store.h"
#include "engine/cli/commands/commands.h"
#include "kernels/device.h"
#include "shard/cluster/launch.h"
#include "shard/cluster/signals.h"

enum { MAX_REQUIRED = 3 };

typedef struct {
    const char *name;
    CommandBit bit;
    Status (*run)(const Options *options, int *exit_status);
    int max_arguments; /* one at least, if any */
    const char *required[MAX_REQUIRED];
    const char *usage, *summary, *example;
} Command;

static const Command commands[] = {
    {.name = "prepare",
     .bit = COMMAND_PREPARE,
     .run = command_prepare,
     .max_arguments = INT_MAX,
     .required = {"out"},
     .usage = "INPUT... --out DIR --tokenizer bytes|tokenizer.json|MODEL_DIR",
     .summary = "Turn text, JSON, CSV, Parquet or Arrow files into token shards.",
     .example = "corpus/*.jsonl.zst --tokenizer Qwen/Qwen2.5-1.5B --holdout 0.01 --out data"},
    {.name = "train",
     .bit = COMMAND_TRAIN,
     .run = command_train,
     .required = {"model", "data", "out"},
     .usage = "--model MODEL --data PATH --out RUN",
     .summary = "Train a model, or carry on training it.",
     .example = "--model llama3-1b --data data --tokens 10B --nproc 8 --out run"},
    {.name = "plan",
     .bit = COMMAND_PLAN,
     .run = command_plan,
     .required = {"model"},
     .usage = "--model MODEL --ranks N",
     .summary = "Estimate a job's memory, traffic and time, or find its fastest layout.",
     .example = "--model llama3-8b --ranks 16 --seq-len 8192 --gpu h100 --search"},
    {.name = "eval",
     .bit = COMMAND_EVAL,
     .run = command_eval,
     .required = {"model", "data"},
     .usage = "--model MODEL --data PATH",
     .summary = "Measure a model's loss, perplexity and accuracy.",
     .example = "--model run --data data/holdout --seq-len 2048"},
    {.name = "generate",
     .bit = COMMAND_GENERATE,
     .run = command_generate,
     .required = {"model", "prompt"},
     .usage = "--model MODEL --prompt TEXT",
     .summary = "Continue a text.",
     .example = "--model run --prompt 'Once upon a time' --top-p 0.9"},
    {.name = "export",
     .bit = COMMAND_EXPORT,
     .run = command_export,
     .max_arguments = 1,
     .required = {"out"},
     .usage = "RUN|CHECKPOINT --out DIR|FILE.tar.gz",
     .summary = "Write a Hugging Face model, or a PEFT adapter.",
     .example = "run --out my-model"},
    {.name = "inspect",
     .bit = COMMAND_INSPECT,
     .run = command_inspect,
     .max_arguments = 1,
     .usage = "RUN|CHECKPOINT|MODEL|DATA",
     .summary = "Show what a run, a checkpoint, a model or a data set holds.",
     .example = "run --verify"},
    {.name = "doctor",
     .bit = COMMAND_DOCTOR,
     .run = command_doctor,
     .usage = "",
     .summary = "Check and measure the device and the collectives.",
     .example = "--nproc 8"},
};

static bool is_help(const char *argument) {
    return strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0;
}

static void print_overview(FILE *stream) {
    fprintf(stream, "Tessera trains language models, sharded over GPUs or CPUs.\n\nusage: "
                    "tessera COMMAND [FLAGS]\n\n");
    for (int i = 0; i < COUNT_OF(commands); i++)
        fprintf(stream, "  %-10s%s\n", commands[i].name, commands[i].summary);
    fprintf(stream, "\n'tessera COMMAND --help' lists a command's flags.\n");
}

static void print_version(void) {
    const Backend *backend;
    printf("tessera " TESSERA_VERSION ", back ends:%s%s\n",
           backend_find("cpu", &backend) == OK ? " cpu" : "",
           backend_find("cuda", &backend) == OK ? " cuda" : "");
}

static Status check_usage(const Command *command, const Options *options) {
    const Names *arguments = &options->arguments;
    if (arguments->count > command->max_arguments)
        return fail(ERROR_INPUT, "'%s' was not expected; usage: tessera %s %s",
                    arguments->items[command->max_arguments], command->name, command->usage);
    if (arguments->count == 0 && command->max_arguments > 0)
        return fail(ERROR_INPUT, "a path is missing; usage: tessera %s %s", command->name,
                    command->usage);
    for (int i = 0; i < MAX_REQUIRED && command->required[i]; i++)
        if (option_origin(options, command->required[i]) == FROM_DEFAULT)
            return fail(ERROR_INPUT, "--%s is missing; usage: tessera %s %s", command->required[i],
                        command->name, command->usage);
    return OK;
}

static Status run_command(const Command *command, int count, char **arguments, int *exit_status) {
    for (int i = 0; i < count; i++)
        if (is_help(arguments[i])) {
            printf("usage: tessera %s %s [FLAGS]\n\n%s\n", command->name, command->usage,
                   command->summary);
            options_print_help(command->bit);
            printf("\nExample:\n  tessera %s %s\n", command->name, command->example);
            return OK;
        }
    if (command->bit == COMMAND_TRAIN)
        signals_catch();
    Options options;
    Status status = options_parse(command->bit, count, arguments, &options);
    if (status == OK)
        status = check_usage(command, &options);
    if (status == OK)
        status = options_check_buckets(command->bit, &options);
    if (status == OK)
        status = command->run(&options, exit_status);
    options_free(&options);
    return status;
}

static Status dispatch(int count, char **arguments, int *exit_status) {
    if (is_help(arguments[0]) || strcmp(arguments[0], "help") == 0) {
        print_overview(stdout);
        return OK;
    }
    if (strcmp(arguments[0], "--version") == 0) {
        print_version();
        return OK;
    }
    for (int i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(arguments[0], commands[i].name) == 0)
            return run_command(&commands[i], count - 1, arguments + 1, exit_status);
    return fail(ERROR_INPUT, "there is no command '%s'; 'tessera --help' lists them", arguments[0]);
}

int main(int count, char **arguments) {
    if (count < 2) {
        print_overview(stderr);
        return error_exit_status(ERROR_INPUT);
    }
    host_unbind_first_thread();
    remote_store = &bucket_store;
    int exit_status = 0;
    Status status = dispatch(count - 1, arguments + 1, &exit_status);
    if (status == OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = fail_errno(ERROR_SYSTEM, "cannot write the output");
    if (status == OK)
        return exit_status;
    log_failure(status);
    launch_report_failure(error_message());
    return exit_status ? exit_status : error_exit_status(status);
}
