# Finds the headers of DLPack, tvm-ffi, XLA and the CUDA libraries. The library links to none of them.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE package_folders COMMAND_ERROR_IS_FATAL ANY)

# Looks in NVIDIA's wheels, whose versions the build pins, and then in a CUDA toolkit.
function(find_header variable header package)
  find_path(${variable} "${header}"
    HINTS ${package_folders} ENV CUDA_HOME ENV CUDA_PATH
    PATHS /usr/local/cuda
    PATH_SUFFIXES ${ARGN} include)
  if(NOT ${variable})
    message(FATAL_ERROR "${header} was not found. Run `${Python_EXECUTABLE} -m pip install ${package}`.")
  endif()
  # pip puts them in a new folder for every build. Behind a link, a compiler cache still knows them.
  if(SKBUILD)
    set(link ${PROJECT_BINARY_DIR}/headers/${package})
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/headers)
    file(CREATE_LINK ${${variable}} ${link} SYMBOLIC)
    set(${variable} ${link} PARENT_SCOPE)
  endif()
endfunction()

find_header(TVM_FFI_HEADERS tvm/ffi/function.h apache-tvm-ffi tvm_ffi/include)
find_header(XLA_HEADERS xla/ffi/api/c_api.h jaxlib jaxlib/include)
find_header(CUDA_HEADERS cuda.h nvidia-cuda-runtime nvidia/cu13/include)
find_header(CRT_HEADERS crt/host_defines.h nvidia-cuda-crt nvidia/cu13/include)
find_header(CCCL_HEADERS nv/target nvidia-cuda-cccl nvidia/cu13/include)
find_header(NVRTC_HEADERS nvrtc.h nvidia-cuda-nvrtc nvidia/cu13/include)
find_header(NVTX_HEADERS nvtx3/nvToolsExt.h nvidia-nvtx nvidia/cu13/include)
find_header(CUBLAS_HEADERS cublasLt.h nvidia-cublas nvidia/cu13/include)
find_header(CUDNN_HEADERS cudnn.h nvidia-cudnn-cu13 nvidia/cudnn/include)
find_header(CUDNN_FRONTEND_HEADERS cudnn_frontend.h nvidia-cudnn-frontend)

add_library(narrowgauge_headers INTERFACE)
target_include_directories(narrowgauge_headers SYSTEM INTERFACE
  ${TVM_FFI_HEADERS} ${CUDA_HEADERS} ${CRT_HEADERS} ${CCCL_HEADERS} ${NVRTC_HEADERS} ${CUBLAS_HEADERS}
  ${CUDNN_HEADERS} ${CUDNN_FRONTEND_HEADERS} ${NVTX_HEADERS})
