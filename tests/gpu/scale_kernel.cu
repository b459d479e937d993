// A CUDA kernel behind an XLA FFI handler: y = 3 * x.
#include <cuda_runtime.h>
#include <xla/ffi/api/ffi.h>

namespace ffi = xla::ffi;

__global__ void triple(const float* x, float* y, size_t count) {
  if (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count) y[i] = 3 * x[i];
}

ffi::Error launch(cudaStream_t stream, ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
  triple<<<(x.element_count() + 255) / 256, 256, 0, stream>>>(x.typed_data(), y->typed_data(), x.element_count());
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(Triple, launch,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Ret<ffi::Buffer<ffi::F32>>());
