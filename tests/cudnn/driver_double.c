/* As much of libcuda.so.1 as cuDNN needs to finish a plan with no GPU: loading a compiled kernel
 * succeeds, and nothing runs. CMakeLists.txt makes every other function an error. */
#include <cuda.h>

static char loaded;

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jitOptions,
                           void **jitOptionsValues, unsigned int numJitOptions,
                           CUlibraryOption *libraryOptions, void **libraryOptionValues,
                           unsigned int numLibraryOptions) {
    (void)jitOptions, (void)jitOptionsValues, (void)numJitOptions;
    (void)libraryOptions, (void)libraryOptionValues, (void)numLibraryOptions;
    *library = (CUlibrary)&loaded;
    return code ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLibraryGetKernel(CUkernel *pKernel, CUlibrary library, const char *name) {
    *pKernel = (CUkernel)&loaded;
    return library && name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLibraryUnload(CUlibrary library) {
    return library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
