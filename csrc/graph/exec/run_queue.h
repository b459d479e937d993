// The runs that have started and have not been waited for, oldest first. An accelerator has up to two, so that
// it never idles between steps. The CPU platform has one, since it shares its cores with the host.
//
// Finishing a run poisons the outputs that depend on a failed op, in later runs too; all others stay readable. Each
// function needs the launch lock, and ends by raising this thread's error. Ctrl-C leaves the runs in the queue.
#pragma once

#include "graph/exec/program.h"
#include "runtime/aten_device.h"

namespace lazuli::graph {

/// Finishes runs until another may start.
void make_room_for_a_run();
/// Finishes the runs that compute these arrays.
void finish_runs_of(std::span<const ArrayPtr> arrays);
void finish_all_runs();
/// Finishes the runs whose failure would have to stop a write of the trace, and could not. Returns whether it waited.
bool finish_runs_that_could_stop(const Trace& trace);

/// There must be room, and no run that could stop it.
void start_run(const Trace& trace, std::shared_ptr<const Program> program);
/// The runs that compute its inputs must be finished. Its errors wait for the next of these calls, as a compiled run's.
/// On an accelerator's ATen device it joins the queue, which must be empty.
void run_interpreted(const Trace& trace, std::optional<c10::Device> accelerator = std::nullopt);

/// Runs are numbered from 1. These two raise nothing.
uint64_t runs_started();
bool is_running_up_to(uint64_t run);

/// The metric for the time of a run.
const char* execution_metric();

}  // namespace lazuli::graph
