// Compiled graphs, and the cache that finds them again by their exact structure.
#pragma once

#include <future>

#include "graph/emit/module.h"
#include "runtime/executable.h"

namespace lazuli::graph {

struct Program {
  Program(Graph graph, std::vector<bool> dynamic_offsets, Module module);

  /// Uploads the trace's numbers, and lists all that the executable takes. `passed` is the last result of the run whose
  /// checks this one follows, or null.
  std::vector<runtime::BufferPtr> arguments(const Trace& trace, runtime::BufferPtr passed) const;

  Graph graph;
  /// For each instruction, whether its storage offset is a run-time input, which it becomes once two runs differ in it.
  std::vector<bool> dynamic_offsets;
  Interface interface;
  runtime::Executable executable;

 private:
  /// For each dtype, the vector of scalars that was last uploaded. Most don't change from one run to the next.
  mutable std::map<DType, std::pair<std::string, runtime::BufferPtr>> uploaded_;
  mutable runtime::BufferPtr true_;
};

std::string cache_key(const Graph& graph);
/// Null on a miss. Needs the launch lock.
std::shared_ptr<const Program> find_program(const std::string& key, const Graph& graph, const Settings& settings);

/// For a graph that has no program, moves its convolutions' weights into the order that the platform wants, and updates
/// the trace. A graph whose weights come in another order again, as new uploads, is left to be compiled as it is.
/// Returns whether anything moved. Needs the launch lock.
bool reorder_weights(Trace& trace);

/// Why a graph is compiled.
struct Reason {
  /// Completes the sentence "the graph was compiled because ...".
  std::string text;
  /// Whether it could be interpreted instead, and whether its runs have paid for the compile.
  bool optional = false, earned = false;
};

/// The making of a program, by XLA or from the disk cache. Only `wait` and `program` don't need the launch lock.
class Compilation {
 public:
  /// Emits the module. XLA's part starts now on another thread if `in_background`, and otherwise in `wait`.
  /// `dynamic_offsets` may be empty; those that differ from a cached program's are added to it.
  Compilation(const Graph& graph, std::vector<bool> dynamic_offsets, Reason reason, bool in_background = false);

  const Reason& reason() const { return reason_; }
  /// Whether other processes take part in its runs.
  bool communicates() const { return communicates_; }
  bool is_done() const { return built_.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }
  void wait() {
    waited_for_ = waited_for_ || !is_done();
    built_.wait();
  }
  /// Waits, and throws if the compile has failed.
  std::shared_ptr<const Program> program() const { return built_.get().program; }
  /// Adds the program to the cache, and reports it.
  void publish(const Trace& trace, std::string_view cause) const;

 private:
  struct Built {
    std::shared_ptr<const Program> program;
    double seconds;
    int64_t memory_maps;
  };

  Reason reason_;
  std::shared_ptr<const Settings> settings_ = settings();
  std::string key_;
  bool communicates_;
  bool waited_for_;  // It has held a program up.
  std::shared_future<Built> built_;
};

/// Waits for the compiles of all threads. A thread that came back from one during Python's shutdown would abort.
void wait_for_compiles();
/// How many graphs were compiled or loaded, since the process began.
int64_t programs_made();
/// How many of them are in the cache. Needs the launch lock.
size_t cache_size();

/// The report of a compilation.
struct Compile {
  const Trace& trace;
  std::string_view cause;
  const Reason& reason;
  double seconds = 0;
  bool from_disk = false;
  /// The most similar graph in the cache, counting those made from 1, if any is at all like this one.
  std::optional<int64_t> nearest{};
  std::vector<std::string> differences{};
};

}  // namespace lazuli::graph
