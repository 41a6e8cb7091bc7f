#include "kernels/cuda/cublaslt.h"

#include <dlfcn.h>

#include "base/path.h"

CublasLt blas;

/* A copy that the process already has wins, as it would if the library were linked. */
Status cublaslt_load(void) {
    Path name = path_format("libcublasLt.so.%d", CUBLAS_VER_MAJOR);
    void *library = dlopen(dlsym(RTLD_DEFAULT, "cublasLtCreate") ? NULL : name.text, RTLD_LAZY);
    bool found = library != NULL;
#define FIND(function) found = found && (*(void **)&blas.function = dlsym(library, #function));
    CUBLASLT_FUNCTIONS(FIND)
    return found ? OK
                 : fail(ERROR_DEVICE, "cannot load cuBLASLt: %s; add its folder to LD_LIBRARY_PATH",
                        dlerror());
}
