/* The command line of the operation harness. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "tests/operations/guards.h"
#include "tests/operations/harness.h"
#include "tests/sample.h"

static const char USAGE[] =
    "usage: test_operations cpu|cuda [options]\n"
    "With no mode, checks small and awkward shapes.\n"
    "  --large            check the shapes of real models\n"
    "  --huge[=BITS]      check samples of tensors past 2^BITS elements (31: about 20 GiB)\n"
    "  --time[=tiny]      time each operation at the Qwen2.5-1.5B shape, or a tiny one\n"
    "  --attention KIND   auto, cudnn or plain; cudnn leaves out the cases outside its limits\n"
    "  --deterministic    require the same bits from cuDNN too\n"
    "  --threads N        of the CPU back end\n"
    "  --sample N         run each list's first case, and one in N of the others, chosen by\n"
    "                     TESSERA_TEST_SEED; TESSERA_TEST_THOROUGH=1 runs them all\n"
    "  --only TEXT        run the tests whose names contain TEXT\n";

static const Test *const families[] = {
    stream_tests,       delta_tests,      matmul_tests,    embedding_tests,    norm_tests,
    rope_tests,         attention_tests,  sinks_tests,     swiglu_tests,       gelu_tests,
    head_norm_tests,    wide_norm_tests,  scaling_tests,   route_scales_tests, rows_tests,
    dropout_tests,      loss_tests,       optimizer_tests, dequantize_tests,   grouped_matmul_tests,
    route_tests,        dispatch_tests,   latent_tests,    head_packing_tests, amax_tests,
    distillation_tests, preference_tests, compress_tests};

typedef struct {
    const char *backend, *only;
    bool tiny;
} Arguments;

static bool parse_attention(const char *text) {
    static const char *const names[] = {"auto", "cudnn", "plain"};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (strcmp(text, names[i]) == 0) {
            harness.settings.attention = (AttentionChoice)i;
            return true;
        }
    return false;
}

static bool parse_number(const char *text, int low, int high, int *number) {
    char *end;
    long value = strtol(text, &end, 10);
    *number = (int)value;
    return *end == '\0' && low <= value && value <= high;
}

static bool parse_option(int option, Arguments *arguments) {
    int bits = 31;
    switch (option) {
    case 'l': harness.mode = MODE_LARGE; return true;
    case 'h':
        if (optarg && !parse_number(optarg, 2, 40, &bits))
            return false;
        harness.mode = MODE_HUGE;
        harness.huge_elements = (int64_t)1 << bits;
        return true;
    case 't':
        harness.mode = MODE_TIME;
        arguments->tiny = optarg != NULL;
        return !optarg || strcmp(optarg, "tiny") == 0;
    case 'a': return parse_attention(optarg);
    case 'd': harness.settings.deterministic = true; return true;
    case 'n': return parse_number(optarg, 1, 1024, &harness.settings.threads);
    case 's': return parse_number(optarg, 1, 1000, &harness.one_in);
    case 'o': arguments->only = optarg; return true;
    default: return false;
    }
}

static bool parse(int argc, char **argv, Arguments *arguments) {
    static const struct option options[] = {{"large", no_argument, NULL, 'l'},
                                            {"huge", optional_argument, NULL, 'h'},
                                            {"time", optional_argument, NULL, 't'},
                                            {"attention", required_argument, NULL, 'a'},
                                            {"deterministic", no_argument, NULL, 'd'},
                                            {"threads", required_argument, NULL, 'n'},
                                            {"only", required_argument, NULL, 'o'},
                                            {"sample", required_argument, NULL, 's'},
                                            {0}};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;)
        if (!parse_option(option, arguments))
            return false;
    arguments->backend = argv[optind];
    return optind == argc - 1;
}

static int set_up(void **state) {
    harness.test = *state;
    harness.sampled_cases = 0;
    harness.label[0] = '\0';
    harness.cases_taken = harness.cases_left_out = 0;
    harness.misaligned = 0;
    harness.bits_may_vary = false;
    harness_prepare_norm(1);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    buffers_free();
    if (harness.cases_left_out == 0 || harness.cases_taken > 0)
        return 0;
    print_error("none of its cases reached cuDNN\n");
    return 1;
}

static void list_tests(const Test *family, const char *text, struct CMUnitTest **tests,
                       int64_t *count) {
    for (const Test *test = family; test->name; test++)
        if (test->mode == harness.mode && strstr(test->name, text))
            APPEND(*tests, *count) = (struct CMUnitTest){test->name, test->function, set_up,
                                                         tear_down, (void *)test->name};
}

static int run_tests_named(const char *text) {
    struct CMUnitTest *tests = NULL;
    int64_t count = 0;
    for (int family = 0; family < COUNT_OF(families); family++)
        list_tests(families[family], text, &tests, &count);
    if (harness.backend->self_check)
        list_tests(self_check_tests, text, &tests, &count);
    if (harness.backend->biased_matmul)
        list_tests(biased_matmul_tests, text, &tests, &count);
    if (harness.has_fp8) {
        list_tests(fp8_cast_tests, text, &tests, &count);
        list_tests(fp8_matmul_tests, text, &tests, &count);
    }
    if (harness.backend->gelu_matmul)
        list_tests(gelu_matmul_tests, text, &tests, &count);
    if (harness.backend->batched_matmul)
        list_tests(batched_matmul_tests, text, &tests, &count);
    if (count == 0) {
        fprintf(stderr, "no test's name contains '%s'\n", text);
        return 2;
    }
    int failures = _cmocka_run_group_tests("operations", tests, (size_t)count, NULL, NULL);
    free(tests);
    return failures != 0;
}

static Status open_device(const char *name) {
    int devices;
    TRY(backend_find(name, &harness.backend));
    TRY(harness.backend->count(&devices));
    TRY(device_open(harness.backend, &harness.settings, &harness.device));
    DeviceInfo info;
    harness.backend->describe(harness.device, &info);
    harness.has_fp8 = info.has_fp8;
    printf("%s; %s\n", info.name, info.libraries);
    if (harness.one_in > 1)
        sample_open(info.name);
    return OK;
}

int main(int argc, char **argv) {
    Arguments arguments = {.only = ""};
    harness.one_in = 1;
    harness.settings =
        (DeviceSettings){.threads = (int)min64(sysconf(_SC_NPROCESSORS_ONLN), 16), .timeout = 300};
    if (!parse(argc, argv, &arguments)) {
        fputs(USAGE, stderr);
        return 2;
    }
    if (open_device(arguments.backend) != OK) {
        fprintf(stderr, "%s\n", error_message());
        return 1;
    }
    guards_open();
    int status = 0;
    if (harness.mode == MODE_TIME)
        print_timings(arguments.tiny);
    else
        status = run_tests_named(arguments.only);
    harness_release_workspace();
    guards_close();
    device_close(harness.device);
    return status;
}
