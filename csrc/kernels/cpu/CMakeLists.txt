# ops/ registers the kernels and calls the blocked, parallel routines in math/, which call the inner loops in simd/.
# Only ops/ and math/isa.cpp include PyTorch.
target_sources(_XLAC PRIVATE math/isa.cpp)
# Its own options keep it out of its folder's unity file.
set_source_files_properties(ops/dropout.cpp TARGET_DIRECTORY _XLAC PROPERTIES COMPILE_OPTIONS -ftree-vectorize)

function(add_instruction_set name)
  add_objects(kernels_${name} -O3 simd/primitives.cpp)
  target_compile_definitions(kernels_${name} PRIVATE LAZULI_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
endfunction()

add_objects(kernels_math -O3
  math/attention.cpp math/blocking.cpp math/convolution.cpp math/depthwise.cpp math/gemm.cpp math/loop.cpp
  math/normalization.cpp math/recurrent.cpp math/rowwise.cpp)

# The linker keeps its first copy of an inline function, so the sets go from the least to the most demanding.
add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()
