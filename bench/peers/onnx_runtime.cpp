// The model that scores a page, and int8 layers, as ONNX graphs that run through ONNX Runtime's C++
// interface.
#include <onnxruntime/core/session/onnxruntime_cxx_api.h>

#include <memory>

#include "peers/glue.hpp"

namespace rankops::bench {
namespace {

using Extents = std::vector<std::int64_t>;
using P = PageProblem;

constexpr Index bags = P::slots * P::items;

template <class T>
Ort::Value tensor(const T* data, const Extents& shape) {
  static const auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const Index size = std::reduce(shape.begin(), shape.end(), Index{1}, std::multiplies());
  return Ort::Value::CreateTensor(host, const_cast<T*>(data), size, shape.data(), shape.size());
}

/// Builds a graph. Each function returns the name of the value that it adds.
class GraphWriter {
 public:
  template <class T>
  std::string input(const std::string& name, const Extents& shape) {
    inputs_.push_back(describe<T>(name, shape));
    return name;
  }

  /// The values are copied.
  template <class T>
  std::string constant(const T* values, const Extents& shape) {
    Ort::AllocatorWithDefaultOptions allocator;
    auto copy = Ort::Value::CreateTensor<T>(allocator, shape.data(), shape.size());
    std::copy_n(values, copy.GetTensorTypeAndShapeInfo().GetElementCount(),
                copy.template GetTensorMutableData<T>());
    const std::string name = fresh_name();
    graph_.AddInitializer(name, copy, false);
    return name;
  }

  std::string list(const Extents& values) { return constant(values.data(), {std::ssize(values)}); }

  std::string node(const char* kind, const std::vector<std::string>& inputs,
                   std::vector<Ort::OpAttr> attributes = {}, const char* domain = "") {
    const std::string name = fresh_name();
    Ort::Node made(kind, domain, name, inputs, {name}, attributes);
    graph_.AddNode(made);
    return name;
  }

  std::string node(const char* kind, const std::vector<std::string>& inputs,
                   Ort::OpAttr attribute) {
    std::vector<Ort::OpAttr> attributes;
    attributes.push_back(std::move(attribute));
    return node(kind, inputs, std::move(attributes));
  }

  std::string reshape(const std::string& value, const Extents& shape) {
    return node("Reshape", {value, list(shape)});
  }

  Ort::Model finish(const std::vector<std::string>& names, const Extents& shape) {
    std::vector<Ort::ValueInfo> outputs;
    for (const std::string& name : names) outputs.push_back(describe<float>(name, shape));
    graph_.SetInputs(inputs_);
    graph_.SetOutputs(outputs);
    Ort::Model model({{"", 21}, {"com.microsoft", 1}});
    model.AddGraph(graph_);
    return model;
  }

 private:
  template <class T>
  static Ort::ValueInfo describe(const std::string& name, const Extents& shape) {
    const Ort::TensorTypeAndShapeInfo info(Ort::TypeToTensorType<T>::type, shape);
    return Ort::ValueInfo(name, Ort::TypeInfo::CreateTensorInfo(info.GetConst()).GetConst());
  }

  std::string fresh_name() { return "value " + std::to_string(++names_); }

  Ort::Graph graph_;
  std::vector<Ort::ValueInfo> inputs_;
  int names_ = 0;
};

Ort::Session session_of(const Ort::Model& model, int threads) {
  static const Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(threads).SetGraphOptimizationLevel(ORT_ENABLE_ALL);
  options.AddConfigEntry("session.force_spinning_stop", "1");  // or it would spin in our turns
  return {environment, model, options};
}

/// The operator into which its dynamic quantiser fuses a layer, once for each slot.
class Int8Layers {
 public:
  Int8Layers(FcProblem<float>& p, int threads) {
    GraphWriter graph;
    for (Index slot = 0; slot < p.slots; ++slot) {
      const SevenBitWeights weights(p, slot);
      std::vector<std::int8_t> codes(weights.codes.size());
      for (Index at = 0; at < std::ssize(codes); ++at) {
        codes[at] = weights.codes[at % p.outputs * p.inputs + at / p.outputs];
      }
      input_names_.push_back(
          graph.input<float>("input " + std::to_string(slot), {p.rows, p.inputs}));
      const std::string sums =
          graph.node("DynamicQuantizeMatMul",
                     {input_names_.back(), graph.constant(codes.data(), {p.inputs, p.outputs}),
                      graph.constant(weights.scales.data(), {p.outputs}), "",
                      graph.constant(&p.bias[slot * p.outputs], {p.outputs})},
                     {}, "com.microsoft");
      output_names_.push_back(graph.node("Relu", {sums}));
    }
    session_ = session_of(graph.finish(output_names_, {p.rows, p.outputs}), threads);
    binding_ = Ort::IoBinding(session_);
    for (Index slot = 0; slot < p.slots; ++slot) {
      binding_.BindInput(input_names_[slot].c_str(),
                         tensor(&p.input[slot * p.rows * p.inputs], {p.rows, p.inputs}));
      binding_.BindOutput(output_names_[slot].c_str(),
                          tensor(&p.output[slot * p.rows * p.outputs], {p.rows, p.outputs}));
    }
  }

  void run() { session_.Run(options_, binding_); }

 private:
  std::vector<std::string> input_names_;
  std::vector<std::string> output_names_;
  Ort::RunOptions options_;
  Ort::Session session_{nullptr};
  Ort::IoBinding binding_{nullptr};
};

/// ONNX has no bags, so these are the ways to sum gathered rows.
enum class Bags : std::uint8_t {
  padded_sum,      // ids are padded with that of a row of zeros, and then ReduceSum
  padded_product,  // the same, but a MatMul with ones sums them
  scattered,       // ScatterND adds each row to its bag
  running_sum      // the differences of a CumSum at the offsets
};

/// The items of a full page attend to each other in one product, of all their rows side by side.
Buffer<float> attention_matrix(const P& p) {
  Buffer<float> matrix;
  for (Index peer = 0; peer < P::items; ++peer) {
    for (Index input = 0; input < P::hidden; ++input) {
      for (Index own = 0; own < P::items; ++own) {
        const float* const row =
            &p.rank_param[((own * P::items + peer) * P::hidden + input) * P::attended];
        matrix.insert(matrix.end(), row, row + P::attended);
      }
    }
  }
  return matrix;
}

/// The table is an input, which spares each session a copy of it.
class Server {
 public:
  Server(const P& p, const Buffer<float>& table, Bags form, int threads, Buffer<float>& scores)
      : p_(p), form_(form), output_(tensor(scores.data(), {P::items, 1})) {
    for (Index bag = 0; bag < bags; ++bag) {
      longest_ = std::max(longest_, p.offsets[bag + 1] - p.offsets[bag]);
    }
    const Extents table_shape{p.requests.vocab_size + 1, p.requests.width};
    const Extents ids_shape = is_padded() ? Extents{bags, longest_} : Extents{1 + p.offsets.back()};
    ids_.resize(is_padded() ? bags * longest_ : ids_shape[0]);
    inputs_.push_back(tensor(table.data(), table_shape));
    inputs_.push_back(tensor(ids_.data(), ids_shape));

    GraphWriter graph;
    const std::string rows = graph.node(
        "Gather", {graph.input<float>("table", table_shape), graph.input<Index>("ids", ids_shape)});
    output_name_ = write_layers(graph, write_bags(graph, rows));
    session_ = session_of(graph.finish({output_name_}, {P::items, 1}), threads);
  }

  void score(Index page) {
    const Index* const ids = p_.ids_of(page);
    std::ranges::fill(ids_, p_.requests.vocab_size);
    for (Index bag = 0; bag < bags; ++bag) {
      std::copy(ids + p_.offsets[bag], ids + p_.offsets[bag + 1],
                ids_.data() + (is_padded() ? bag * longest_ : 1 + p_.offsets[bag]));
    }
    const char* const input_names[] = {"table", "ids"};
    const char* const output_name = output_name_.c_str();
    session_.Run(Ort::RunOptions(nullptr), input_names, inputs_.data(), 2, &output_name, &output_,
                 1);
  }

 private:
  bool is_padded() const { return form_ == Bags::padded_sum || form_ == Bags::padded_product; }

  /// Ids that are not padded start with that of the row of zeros.
  std::string write_bags(GraphWriter& graph, const std::string& rows) const {
    const Index width = p_.requests.width;
    if (form_ == Bags::padded_sum) return graph.node("ReduceSum", {rows, graph.list({1})});
    if (form_ == Bags::padded_product) {
      const Buffer<float> ones(longest_, 1);
      return graph.node("MatMul", {graph.constant(ones.data(), {1, longest_}), rows});
    }
    if (form_ == Bags::scattered) {
      Extents bag_of{0};
      for (Index bag = 0; bag < bags; ++bag) bag_of.resize(1 + p_.offsets[bag + 1], bag);
      const Buffer<float> zeros(bags * width);
      return graph.node("ScatterND",
                        {graph.constant(zeros.data(), {bags, width}),
                         graph.constant(bag_of.data(), {std::ssize(bag_of), 1}), rows},
                        Ort::OpAttr("reduction", "add", 3, ORT_OP_ATTR_STRING));
    }
    const std::string sums = graph.node("CumSum", {rows, graph.list({0})});
    const auto sums_at = [&](const Index* offsets) {
      return graph.node("Gather", {sums, graph.constant(offsets, {bags})});
    };
    return graph.node("Sub", {sums_at(&p_.offsets[1]), sums_at(&p_.offsets[0])});
  }

  std::string write_layers(GraphWriter& graph, std::string value) const {
    const auto multiply = [&](const Extents& shape, const Buffer<float>& weight,
                              const Extents& weight_shape) {
      value = graph.node(
          "MatMul", {graph.reshape(value, shape), graph.constant(weight.data(), weight_shape)});
    };
    const Index width = p_.requests.width;
    const Index features = P::slots * P::slot_outputs;
    const Index by_item[] = {1, 0, 2};
    multiply({P::slots, P::items, width}, p_.slot_weight, {P::slots, width, P::slot_outputs});
    value = graph.node("Transpose", {value}, Ort::OpAttr("perm", by_item, 3, ORT_OP_ATTR_INTS));
    multiply({P::items, features}, p_.hidden_weight, {features, P::hidden});
    multiply({1, P::items * P::hidden}, attention_matrix(p_),
             {P::items * P::hidden, P::items * P::attended});
    multiply({P::items, P::attended}, p_.score_weight, {P::attended, 1});
    return value;
  }

  const P& p_;
  Bags form_;
  Index longest_ = 0;
  Buffer<Index> ids_;
  std::vector<Ort::Value> inputs_;
  Ort::Value output_;
  std::string output_name_;
  Ort::Session session_{nullptr};
};

}  // namespace

Contender onnx_runtime_page(const P& p, int threads, Index& next_page, Buffer<float>& scores) {
  const auto table = std::make_shared<Buffer<float>>();
  table->reserve(p.requests.table.size() + p.requests.width);
  table->assign(p.requests.table.begin(), p.requests.table.end());
  table->resize(table->size() + p.requests.width);  // a last row of zeros
  std::vector<Call> forms;
  for (const Bags form :
       {Bags::padded_sum, Bags::padded_product, Bags::scattered, Bags::running_sum}) {
    for (int own = 1; own <= threads; ++own) {
      if (form == Bags::scattered && own > 1) continue;  // its threads would race on a bag
      const auto server = std::make_shared<Server>(p, *table, form, own, scores);
      forms.push_back([table, server, &next_page] { server->score(next_page++); });
    }
  }
  return {"ONNX Runtime", fastest_of(forms)};
}

Contender onnx_runtime_int8(FcProblem<float>& p, int threads) {
  std::vector<Call> forms;
  for (int own = 1; own <= threads; ++own) {
    forms.push_back([layers = std::make_shared<Int8Layers>(p, own)] { layers->run(); });
  }
  return {"ONNX Runtime", fastest_of(forms)};
}

}  // namespace rankops::bench
