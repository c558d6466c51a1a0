// The three rankers of networks.py, as a server would write them. serving.py loads this library.
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <rankops/rankops.hpp>
#include <string>
#include <vector>

namespace {

using namespace rankops;
using Input = View<const float>;
using Output = View<float>;

/// Gives a model its parameters by their names in PyTorch.
class Parameters {
 public:
  Parameters(Cpu& cpu, Precision precision) : cpu_(cpu), precision_(precision) {}

  void add(const std::string& name, const Input& tensor) { tensors_[name] = tensor; }

  Input operator[](const std::string& name) const {
    const auto found = tensors_.find(name);
    return found != tensors_.end() ? found->second : Input();
  }

  Precision precision() const { return precision_; }
  PackedWeights packed(const Input& weight) const { return {cpu_, weight, precision_}; }

 private:
  Cpu& cpu_;
  Precision precision_;
  std::map<std::string, Input> tensors_;
};

struct Dense {
  Dense(const Parameters& all, const std::string& name) {
    const Input own = all[name + ".weight"];
    const Shape& shape = own.shape();
    const Index slots = own.ndim() == 3 ? shape[0] : 1;
    weight = all.packed(own.reshaped({slots, shape[own.ndim() - 2], shape.back()}));
    if (all[name + ".bias"].present()) bias = all[name + ".bias"].reshaped({slots, shape.back()});
  }

  PackedWeights weight;
  Input bias;
};

struct Norm {
  Norm(const Parameters& all, const std::string& name)
      : weight(all[name + ".weight"]), bias(all[name + ".bias"]) {}

  Input weight;
  Input bias;
};

/// Memory that serves layer after layer, and so stays in the cache.
class Buffer {
 public:
  Output operator()(const Shape& shape) {
    std::size_t size = 1;
    for (const Index extent : shape) size *= static_cast<std::size_t>(extent);
    if (values_.size() < size) values_.resize(size);
    return {values_.data(), shape};
  }

  Output after(const Dense& dense, const Input& input) {
    return (*this)(packed_fc_shape(input.shape(), dense.weight.shape()));
  }

 private:
  AlignedVector<float> values_;
};

/// Calls the operators, and adds up the time of each.
class Operators {
 public:
  explicit Operators(int threads) : cpu({.threads = threads}) {}

  Output dense(const Dense& layer, PackedFcForwardArgs args) {
    args.weight = layer.weight;
    args.bias = layer.bias;
    timed("packed_fc", [&] { packed_fc_forward(cpu, args); });
    return args.output;
  }

  Output norm(const Norm& layer, LayerNormForwardArgs<float> args) {
    const Shape row = layer_norm_shape(args.input.shape(), args.axes).weight;
    args.weight = layer.weight.reshaped(row);
    args.bias = layer.bias.reshaped(row);
    timed("layer_norm", [&] { layer_norm_forward(cpu, args); });
    return args.output;
  }

  void attend(const SequenceAttentionForwardArgs<float>& args) {
    timed("sequence_attention", [&] { sequence_attention_forward(cpu, args); });
  }

  Cpu cpu;
  std::map<std::string_view, std::chrono::duration<double>> times;

 private:
  void timed(std::string_view name, const std::invocable auto& call) {
    const auto start = std::chrono::steady_clock::now();
    call();
    times[name] += std::chrono::steady_clock::now() - start;
  }
};

/// Its input is [slots, rows, width], and its scores are [slots, candidates, 1].
struct Model {
  virtual ~Model() = default;
  virtual void score(Operators& ops, const Input& input, const Output& scores) = 0;
};

class Cross : public Model {
 public:
  explicit Cross(const Parameters& all) {
    for (const std::string layer : {"parts.0", "parts.1", "parts.2"}) {
      layers_.push_back({{all, layer + ".down"}, {all, layer + ".up"}});
    }
    for (const char* layer : {"parts.3", "parts.4", "parts.5"}) tower_.emplace_back(all, layer);
  }

  void score(Operators& ops, const Input& x0, const Output& scores) override {
    Input x = x0;
    for (const auto& [down, up] : layers_) {
      const Input narrow = ops.dense(down, {.input = x, .output = narrow_.after(down, x)});
      x = ops.dense(up, {.input = narrow, .output = next(up, narrow), .gate = x0, .residual = x});
    }
    for (const Dense& layer : std::span(tower_).first(2)) {
      x = ops.dense(layer, {.input = x, .output = next(layer, x), .activation = Activation::relu});
    }
    ops.dense(tower_[2], {.input = x, .output = scores});
  }

 private:
  Output next(const Dense& layer, const Input& x) {
    std::swap(wide_[0], wide_[1]);
    return wide_[0].after(layer, x);
  }

  std::vector<std::pair<Dense, Dense>> layers_;
  std::vector<Dense> tower_;
  Buffer narrow_, wide_[2];
};

class Mixer : public Model {
 public:
  explicit Mixer(const Parameters& all)
      : blocks_{{all, "parts.0"}, {all, "parts.1"}}, head_(all, "head") {}

  void score(Operators& ops, const Input& input, const Output& scores) override {
    const Shape& shape = input.shape();
    const Shape in_pieces{shape[0], shape[1], shape[0], shape[2] / shape[0]};
    const Output mixed = mixed_(shape), y = y_(shape);
    Input x = input;
    for (const Block& block : blocks_) {
      const Input pieces = x.reshaped(in_pieces);
      ops.norm(block.mixed, {.input = pieces,
                             .residual = pieces.transposed(0, 2),
                             .output = mixed.reshaped(in_pieces),
                             .axes = 2});
      const Input wide = ops.dense(
          block.up,
          {.input = mixed, .output = wide_.after(block.up, mixed), .activation = Activation::gelu});
      ops.dense(block.down, {.input = wide, .output = y});
      x = ops.norm(block.last, {.input = y, .residual = mixed, .output = y});
    }
    ops.dense(head_, {.input = x, .output = scores});
  }

 private:
  struct Block {
    Block(const Parameters& all, const std::string& name)
        : mixed(all, name + ".mixed"),
          last(all, name + ".last"),
          up(all, name + ".up"),
          down(all, name + ".down") {}

    Norm mixed, last;
    Dense up, down;
  };

  Block blocks_[2];
  Dense head_;
  Buffer mixed_, wide_, y_;
};

class Sequence : public Model {
 public:
  explicit Sequence(const Parameters& all)
      : blocks_{{all, "parts.0"}, {all, "parts.1"}},
        head_(all, "head"),
        attention_precision_(all.precision() == Precision::int8 ? Precision::bfloat16
                                                                : Precision::float32) {}

  void score(Operators& ops, const Input& input, const Output& scores) override {
    const Index candidates = scores.size();
    Input x = run(ops, blocks_[0], input, input.shape()[1], candidates);
    x = run(ops, blocks_[1], x, candidates, candidates);
    ops.dense(head_, {.input = x, .output = scores});
  }

 private:
  struct Block {
    Block(const Parameters& all, const std::string& name)
        : first(all, name + ".first"),
          second(all, name + ".second"),
          query(all, name + ".query"),
          key_value(all, name + ".key_value"),
          attended(all, name + ".attended"),
          up(all, name + ".up"),
          down(all, name + ".down") {}

    Norm first, second;
    Dense query, key_value, attended, up, down;
  };

  /// Returns the block's outputs for the last `queries` tokens.
  Input run(Operators& ops, const Block& block, const Input& x, Index queries, Index candidates) {
    constexpr Index heads = 2;
    const Index tokens = x.shape()[1], width = x.shape()[2];
    const Shape asked{1, queries, width}, by_head{queries, heads, width / heads};
    const auto last = [&](const Input& all) { return all.sliced(1, tokens - queries, tokens); };

    const Input normal = ops.norm(block.first, {.input = x, .output = normal_(x.shape())});
    const Input query = ops.dense(block.query, {.input = last(normal), .output = narrow_(asked)});
    const Input key_value =
        ops.dense(block.key_value, {.input = normal, .output = wide_({1, tokens, 2 * width})})
            .reshaped({tokens, 2 * heads, width / heads});
    const Index query_offsets[] = {0, queries}, key_offsets[] = {0, tokens};
    ops.attend({.query = query.reshaped(by_head),
                .key = key_value.sliced(1, 0, heads),
                .value = key_value.sliced(1, heads, 2 * heads),
                .query_offsets = query_offsets,
                .key_offsets = key_offsets,
                .candidates = {&candidates, {1}},
                .output = normal_(by_head),
                .causal = true,
                .precision = attention_precision_});
    const Input y = ops.dense(
        block.attended, {.input = normal_(asked), .output = narrow_(asked), .residual = last(x)});

    const Input z = ops.norm(block.second, {.input = y, .output = normal_(asked)});
    const Input wide = ops.dense(
        block.up, {.input = z, .output = wide_.after(block.up, z), .activation = Activation::gelu});
    return ops.dense(block.down, {.input = wide, .output = x_(asked), .residual = y});
  }

  Block blocks_[2];
  Dense head_;
  Precision attention_precision_;
  Buffer normal_, narrow_, wide_, x_;
};

/// For a model whose candidates do not meet. Each thread takes its share of them through all the
/// layers, a part at a time, so that no value leaves that core's cache.
template <std::derived_from<Model> Inner>
class InParts : public Model {
 public:
  InParts(const Parameters& all, int threads) : whole_(all) {
    for (int thread = 0; thread < threads; ++thread) workers_.emplace_back(whole_);
  }

  void score(Operators& ops, const Input& input, const Output& scores) override {
    const Index rows = input.shape()[1], threads = std::ssize(workers_);
    if (rows < least_rows * threads) return whole_.score(ops, input, scores);
    const Index parts_each = (rows - 1) / (most_rows * threads) + 1;
    const auto first_row = [&](Index part) { return rows * part / (parts_each * threads); };
    ops.cpu.for_each(threads, [&](Index thread) {
      Worker& worker = workers_[static_cast<std::size_t>(thread)];
      for (Index part = thread * parts_each; part < (thread + 1) * parts_each; ++part) {
        const Index begin = first_row(part), end = first_row(part + 1);
        worker.model.score(worker.ops, input.sliced(1, begin, end), scores.sliced(1, begin, end));
      }
    });
    for (auto& [name, time] : workers_[0].ops.times) ops.times[name] += std::exchange(time, {});
  }

 private:
  // Each part reads all the weights, so for fewer rows the threads share those instead.
  static constexpr Index least_rows = 24, most_rows = 64;

  struct Worker {
    explicit Worker(const Inner& original) : model(original) {}  // which shares its weights

    Inner model;
    Operators ops{1};
  };

  Inner whole_;
  std::deque<Worker> workers_;
};

struct Server {
  Server(int threads, Precision precision) : ops(threads), parameters(ops.cpu, precision) {}

  Operators ops;
  Parameters parameters;
  std::unique_ptr<Model> model;
};

}  // namespace

extern "C" {

Server* new_server(int threads, bool int8) {
  return new Server(threads, int8 ? Precision::int8 : Precision::float32);
}

void delete_server(Server* server) { delete server; }

/// The server borrows `data`.
void add_parameter(Server* server, const char* name, const float* data, const Index* shape,
                   int axes) {
  server->parameters.add(name, {data, std::vector(shape, shape + axes)});
}

void make_model(Server* server, const char* name) {
  using namespace std::string_view_literals;
  const Parameters& all = server->parameters;
  const int threads = server->ops.cpu.threads();
  if (name == "Cross"sv) server->model = std::make_unique<InParts<Cross>>(all, threads);
  if (name == "Mixer"sv) server->model = std::make_unique<InParts<Mixer>>(all, threads);
  if (name == "Sequence"sv) server->model = std::make_unique<Sequence>(all);
}

void score(Server* server, const float* input, const Index* shape, int axes, float* scores,
           Index count) {
  const Index slots = axes == 3 ? shape[0] : 1;
  server->model->score(server->ops, {input, {slots, shape[axes - 2], shape[axes - 1]}},
                       {scores, {slots, count / slots, 1}});
}

/// All the time that an operator has taken.
double seconds_in(Server* server, const char* name) {
  const auto found = server->ops.times.find(name);
  return found != server->ops.times.end() ? found->second.count() : 0;
}
}
