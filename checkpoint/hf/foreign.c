#include "checkpoint/hf/foreign.h"

#include <fnmatch.h>

#include "checkpoint/safetensors/safetensors.h"

#define PICKLED                                                                                    \
    "pickled weights, which can run code and are not read; load the model in transformers and "    \
    "call save_pretrained() to get safetensors"
#define PACKED "an archive; unpack it and give the folder"

/* The first that matches counts. */
static const struct {
    const char *pattern, *reason;
} forms[] = {
    {"adapter_model.bin", "a pickled adapter, which can run code and is not read; load it in PEFT "
                          "and call save_pretrained() to get safetensors"},
    {"adapter_*", "one file of an adapter; give the folder that has " ADAPTER_CONFIG_NAME
                  " and " ADAPTER_WEIGHTS_NAME},
    {"pytorch_model*.bin*", PICKLED},
    {"*.pt", PICKLED},
    {"*.pth", PICKLED},
    {"*.ckpt", PICKLED},
    {"*.gguf", "GGUF weights, which are usually quantised and are not read; use the Hugging Face "
               "model that they were made from"},
    {"*.safetensors", "weights alone; give a folder with config.json and " SAFETENSORS_NAME
                      ", or with several parts and their " SAFETENSORS_INDEX_NAME},
    {"*.tar", PACKED},
    {"*.tar.*", PACKED},
    {"*.tgz", PACKED},
    {"*.zip", PACKED},
};

Status foreign_check_file(const char *path) {
    for (int i = 0; i < COUNT_OF(forms) && !path_has_suffix(path, "config.json"); i++)
        if (fnmatch(forms[i].pattern, path_name(path).text, 0) == 0)
            return fail(ERROR_INPUT, "%s is %s", path, forms[i].reason);
    return OK;
}

Status foreign_check_folder(const char *folder) {
    Names names;
    TRY(folder_list(folder, &names));
    Status status = OK;
    for (int i = 0; i < COUNT_OF(forms) && status == OK; i++)
        for (int j = 0; j < names.count && status == OK; j++)
            if (fnmatch(forms[i].pattern, names.items[j], 0) == 0)
                status =
                    fail(ERROR_INPUT, "%s has %s: %s", folder, names.items[j], forms[i].reason);
    names_free(&names);
    return status;
}
