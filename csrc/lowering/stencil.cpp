#include "lowering/stencil.h"

#include <algorithm>

#include "lowering/indexing.h"
#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

constexpr int64_t kAbsent = -1;
// Beyond these, a gather and a reduction make a smaller program than slices and additions.
constexpr size_t kMaxRuns = 6;
constexpr int64_t kMaxTerms = 8;

// Sources in arithmetic progression.
struct Run {
  int64_t first, step, count;
};

std::vector<Run> runs_of(const Ints& sources) {
  std::vector<Run> runs;
  for (int64_t source : sources) {
    Run* run = runs.empty() || (runs.back().first == kAbsent) != (source == kAbsent) ? nullptr : &runs.back();
    if (run != nullptr && run->count == 1) run->step = source - run->first;
    if (run != nullptr && source == run->first + run->count * run->step) {
      ++run->count;
    } else {
      runs.push_back({source, 0, 1});
    }
  }
  return runs;
}

Value read_run(V x, int64_t dim, Run run, V fill) {
  Ints shape = replace_at(x.shape(), dim, run.count);
  int64_t last = run.first + (run.count - 1) * run.step;
  if (run.first == kAbsent) return broadcast_to(fill, shape);
  if (run.step == 0) return broadcast_to(slice(x, dim, last, last + 1), shape);
  if (run.step > 0) return slice(x, dim, run.first, last + 1, run.step);
  return reverse(slice(x, dim, last, run.first + 1, -run.step), {dim});
}

// `x` at `sources` along `dim`, by the cheapest ops that will do.
Value read(V x, int64_t dim, Ints sources, V fill) {
  int64_t size = x.size(dim);
  int64_t count = std::ssize(sources);
  if (std::vector<Run> runs = runs_of(sources); runs.size() <= kMaxRuns) {
    return concatenate(map_vector(runs, [&](Run run) { return read_run(x, dim, run, fill); }), dim);
  }
  if (count % size == 0 &&
      std::ranges::all_of(range(0, count), [&](int64_t i) { return sources[i] == i * size / count; })) {
    Value column = unsqueeze(x, dim + 1);
    return reshape(broadcast_to(column, replace_at(column.shape(), dim + 1, count / size)),
                   replace_at(x.shape(), dim, count));
  }
  Value index = constant({index_dtype(x.size(dim) + 1), {count}}, {sources.begin(), sources.end()});
  Value taken = take_slices(x, dim, index);
  if (std::ranges::count(sources, kAbsent) == 0) return taken;
  return where(broadcast_in_dim(index != kAbsent, taken.shape(), {dim}), taken, fill);
}

// The weighted taps from `begin` to `end` of each row, row after row.
Value read_taps(const Stencil& stencil, V x, int64_t dim, int64_t begin, int64_t end, V fill, bool weighted) {
  Ints sources;
  std::vector<Literal> weights;
  std::optional<double> first_weight;
  bool uniform = true;
  for (const std::vector<Tap>& row : stencil.rows) {
    for (int64_t k = begin; k < end; ++k) {
      Tap tap = k < std::ssize(row) ? row[k] : Tap{kAbsent};
      sources.push_back(tap.source);
      weights.emplace_back(tap.weight);
      if (tap.source == kAbsent) continue;
      if (!first_weight) first_weight = tap.weight;
      uniform &= tap.weight == *first_weight;
    }
  }
  Value taps = read(x, dim, sources, fill);
  if (!weighted || (uniform && first_weight.value_or(1) == 1)) return taps;
  if (uniform) return taps * *first_weight;
  return taps * broadcast_in_dim(constant({x.dtype(), {taps.size(dim)}}, weights), taps.shape(), {dim});
}

Value split_rows(V taps, int64_t dim, int64_t width) {
  Ints shape = replace_at(taps.shape(), dim, width);
  shape.insert(shape.begin() + dim, taps.size(dim) / width);
  return reshape(taps, shape);
}

}  // namespace

void Stencil::add(int64_t output, int64_t source, double weight) {
  if (source < 0 || source >= inputs) return;
  std::vector<Tap>& row = rows.at(output);
  if (row.empty() || row.back().source != source) row.push_back({source, 0});
  row.back().weight += weight;
}

Stencil Stencil::transposed() const {
  Stencil result(std::ssize(rows), inputs);
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    for (Tap tap : rows[i]) result.add(tap.source, i, tap.weight);
  }
  return result;
}

int64_t Stencil::width() const {
  int64_t longest = 0;
  for (const std::vector<Tap>& row : rows) longest = std::max<int64_t>(longest, std::ssize(row));
  return longest;
}

Value filter(const Stencil& stencil, V x, int64_t dim) {
  int64_t width = stencil.width();
  if (width == 0) return full({x.dtype(), replace_at(x.shape(), dim, std::ssize(stencil.rows))}, 0);
  Value zero = constant(x.dtype(), 0);
  if (width > kMaxTerms) {
    return sum(split_rows(read_taps(stencil, x, dim, 0, width, zero, true), dim, width), {dim + 1});
  }
  Value total = read_taps(stencil, x, dim, 0, 1, zero, true);
  for (int64_t k = 1; k < width; ++k) total = plus(total, read_taps(stencil, x, dim, k, k + 1, zero, true));
  return total;
}

Value filter(const Stencils& stencils, Value x) {
  x = widen(x);
  for (int64_t i = 1; i <= std::ssize(stencils); ++i) x = filter(stencils[stencils.size() - i], x, x.rank() - i);
  return x;
}

Stencils transposed(const Stencils& stencils) { return map_vector(stencils, &Stencil::transposed); }

Value windows(const Stencil& stencil, V x, int64_t dim, V fill) {
  int64_t width = std::max<int64_t>(stencil.width(), 1);
  return split_rows(read_taps(stencil, x, dim, 0, width, fill, false), dim, width);
}

Ints trailing(const Ints& shape, int64_t count) {
  return pick(shape, range(std::ssize(shape) - count, std::ssize(shape)));
}

Ints per_dim(const Ints& values, int64_t count) { return values.size() == 1 ? Ints(count, values[0]) : values; }

}  // namespace lazuli::lowering
