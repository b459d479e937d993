// Where XLA's CPU compiler would not give eager's result, or not at its cost, this pass puts another form in its place.
// Like the safeguards, it runs just before the compile.
//
// - XLA's `exp` gives no denormal number, and its `log` and `rsqrt` take none.
// - XLA turns NaN into the integer 0, and saturates. An x86 processor gives the lowest integer for both.
// - It fuses a small update with a reshape before it or with its users, and then copies the whole array. Barriers keep
//   them apart.
// - It takes a sine for cheap, and computes a rotary embedding's table again for each head of each layer.
#pragma once

#include "stablehlo/module.h"

namespace lazuli::hlo {

void use_cpu_forms(Module& module);

}  // namespace lazuli::hlo
