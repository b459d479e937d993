cmake_minimum_required(VERSION 3.24)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

project(lazuli LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

option(LAZULI_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

function(ask_python variable expression)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -B -c "from for_torch import *; print(${expression})"
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/build_support
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(TORCH_DIR "package('torch').folder")
ask_python(TORCH_VERSION "package('torch').version")
ask_python(JAXLIB_VERSION "package('jaxlib').version")
ask_python(JAXLIB_DIR "package('jaxlib').folder")

option(CMAKE_UNITY_BUILD "Compile each folder as one file, which reads PyTorch's headers once" ON)

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB LOWERINGS csrc/lowering/*.cpp csrc/kernels/cuda/*.cpp)
list(FILTER SOURCES EXCLUDE REGEX "/csrc/kernels/cpu/(math|simd)/")
list(REMOVE_ITEM SOURCES ${LOWERINGS})
Python_add_library(_XLAC MODULE WITH_SOABI ${SOURCES})
set_target_properties(_XLAC PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source ${SOURCES})
  cmake_path(GET source PARENT_PATH folder)
  string(REGEX REPLACE ".*/csrc/" "" folder ${folder})
  string(MAKE_C_IDENTIFIER ${folder} group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()

# A part of the extension that includes no PyTorch, and has an optimization level of its own.
function(add_objects name level)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_compile_options(${name} PRIVATE ${level} $<TARGET_PROPERTY:_XLAC,COMPILE_OPTIONS>)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)
  target_link_libraries(_XLAC PRIVATE ${name})
endfunction()

add_subdirectory(csrc/kernels/cpu)
# Lowerings run once for each compile, so the time to build them matters more than the time to run them.
add_objects(lowerings -Og ${LOWERINGS})
target_precompile_headers(lowerings PRIVATE csrc/lowering/lowering.h)

target_include_directories(_XLAC PRIVATE csrc)
target_include_directories(_XLAC SYSTEM PRIVATE
  ${TORCH_DIR}/include ${TORCH_DIR}/include/torch/csrc/api/include ${JAXLIB_DIR}/include)
target_compile_options(_XLAC PRIVATE -Wall -Wextra)
target_link_directories(_XLAC PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(_XLAC PRIVATE torch_cpu c10 torch_python ${CMAKE_DL_LIBS})
set_target_properties(_XLAC PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib")

if(LAZULI_SANITIZE)
  target_compile_options(_XLAC PRIVATE -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -O0 -g1)
  target_link_options(_XLAC PRIVATE -fsanitize=address,undefined)
endif()

# Not built by default; they are here so that clang-tidy knows their flags.
add_library(example_kernel MODULE EXCLUDE_FROM_ALL examples/rms_norm_kernel.cpp)
target_include_directories(example_kernel SYSTEM PRIVATE ${JAXLIB_DIR}/include)
add_library(simulated_device MODULE EXCLUDE_FROM_ALL tests/runtime/simulated_device.cpp)
target_include_directories(simulated_device SYSTEM PRIVATE ${TORCH_DIR}/include)

# The package compares these with the torch and the jaxlib that it finds, before it uses them.
ask_python(VERSION "version()")
file(CONFIGURE OUTPUT _built_for.py CONTENT
  "TORCH_VERSION = \"${TORCH_VERSION}\"\nJAXLIB_VERSION = \"${JAXLIB_VERSION}\"\nVERSION = \"${VERSION}\"\n")
install(TARGETS _XLAC LIBRARY DESTINATION torch_xla)
install(FILES ${CMAKE_BINARY_DIR}/_built_for.py DESTINATION torch_xla)
if(SKBUILD)
  install(FILES src/_torch_xla_autoload.py DESTINATION .)
endif()
