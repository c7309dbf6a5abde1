// The native form of each op. edgeinfer/ir/program.py declares the schemas and documents the fields, and
// docs/adding-an-op.md lists the steps for a new op.
//
// Each op struct has:
//   kName           the name of its Python dataclass
//   for_each_field  calls visit(name, member) for each field of that dataclass; bindings, operand lists, constant
//                   uploads and prefetching are derived from it
//   validate        throws unless the kernels can safely run the op, and returns its output width
#pragma once

#include <optional>
#include <variant>

#include "core/matrix.h"

namespace edgeinfer {

class Program;

using Value = int;  // the index of the op that produces it
constexpr Value kNoValue = -1;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxConvSize = 16;

// The field types that refer to other values. They differ from int so that visitors can tell them from attributes.
struct Operand {
  Value value = kNoValue;
  operator Value() const { return value; }
};
struct OptionalOperand : Operand {};

enum class Function { kSilu, kGeluTanh, kSigmoid, kGelu, kQuickGelu };

// The base class of an op selects the kind of kernel that each executor must provide for it.
struct TokenwiseOp {};  // reads only the output token of its operands
struct MixingOp {};     // also reads other tokens, so it runs as a stage of its own

struct Input {
  static constexpr const char* kName = "Input";
  static void for_each_field(auto&, auto&&) {}
  int validate(const Program& program, int width);
};

struct Linear {
  Operand x;
  std::shared_ptr<const Matrix> weight;
  std::vector<float> bias;
  OptionalOperand addend;

  static constexpr const char* kName = "Linear";
  static void for_each_field(auto& op, auto&& visit) {
    visit("x", op.x), visit("weight", op.weight), visit("bias", op.bias), visit("addend", op.addend);
  }
  int validate(const Program& program, int width);
};

struct Norm : TokenwiseOp {
  Operand x;
  std::vector<float> gain, bias;
  float epsilon;
  bool centered;

  static constexpr const char* kName = "Norm";
  static void for_each_field(auto& op, auto&& visit) {
    visit("x", op.x), visit("gain", op.gain), visit("bias", op.bias);
    visit("epsilon", op.epsilon), visit("centered", op.centered);
  }
  int validate(const Program& program, int width);
};

struct Rope : TokenwiseOp {
  Operand x, cos, sin;
  int head_size;

  static constexpr const char* kName = "Rope";
  static void for_each_field(auto& op, auto&& visit) {
    visit("x", op.x), visit("cos", op.cos), visit("sin", op.sin), visit("head_size", op.head_size);
  }
  int validate(const Program& program, int width);
};

struct Attention : MixingOp {
  Operand q, k, v;
  int head_size;
  float scale;
  int window;      // 0: none
  float soft_cap;  // 0: none
  std::vector<float> key_center;
  std::vector<float> key_smoothing;  // multiplies the centered keys and divides the queries of an int8 cache

  static constexpr const char* kName = "Attention";
  static void for_each_field(auto& op, auto&& visit) {
    visit("q", op.q), visit("k", op.k), visit("v", op.v), visit("head_size", op.head_size), visit("scale", op.scale);
    visit("window", op.window), visit("soft_cap", op.soft_cap), visit("key_center", op.key_center);
    visit("key_smoothing", op.key_smoothing);
  }
  int validate(const Program& program, int width);
};

struct SpanAttention : MixingOp {
  Operand q, k, v, spans;
  int head_size;
  float scale;

  static constexpr const char* kName = "SpanAttention";
  static void for_each_field(auto& op, auto&& visit) {
    visit("q", op.q), visit("k", op.k), visit("v", op.v), visit("spans", op.spans);
    visit("head_size", op.head_size), visit("scale", op.scale);
  }
  int validate(const Program& program, int width);
};

struct DeltaRule : MixingOp {
  Operand x, time_step, beta_logit;
  std::vector<float> conv_weights, decay_rates;
  int key_size;
  int value_size;  // set by `validate`

  static constexpr const char* kName = "DeltaRule";
  static void for_each_field(auto& op, auto&& visit) {
    visit("x", op.x), visit("time_step", op.time_step), visit("beta_logit", op.beta_logit);
    visit("conv_weights", op.conv_weights), visit("decay_rates", op.decay_rates), visit("key_size", op.key_size);
  }
  int validate(const Program& program, int width);
};

struct Activate : TokenwiseOp {
  Operand x;
  Function function;
  OptionalOperand factor;

  static constexpr const char* kName = "Activate";
  static void for_each_field(auto& op, auto&& visit) {
    visit("x", op.x), visit("function", op.function), visit("factor", op.factor);
  }
  int validate(const Program& program, int width);
};

struct Add : TokenwiseOp {
  Operand x, y;

  static constexpr const char* kName = "Add";
  static void for_each_field(auto& op, auto&& visit) { visit("x", op.x), visit("y", op.y); }
  int validate(const Program& program, int width);
};

using Op = std::variant<Input, Linear, Norm, Rope, Attention, SpanAttention, DeltaRule, Activate, Add>;

template <class... Cases>
struct Overload : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overload(Cases...) -> Overload<Cases...>;

// Calls visit(name, member) for each field of `op` that has type Field or derives from it.
template <class Field>
void for_each_field_of_type(const Op& op, auto&& visit) {
  auto filter = [&]<class T>(const char* name, const T& member) {
    if constexpr (std::is_same_v<Field, T> || std::is_base_of_v<Field, T>) visit(name, member);
  };
  std::visit([&]<class T>(const T& typed) { T::for_each_field(typed, filter); }, op);
}

template <class Category>
bool has_category(const Op& op) {
  return std::visit([]<class T>(const T&) { return std::is_base_of_v<Category, T>; }, op);
}

// Calls `kernel` with `op`, which must be of Category. Fails to compile unless `kernel` accepts every op of Category.
template <class Category>
void dispatch(const Op& op, auto&& kernel) {
  std::visit(
      [&]<class T>(const T& typed) {
        static_assert(std::is_base_of_v<TokenwiseOp, T> || std::is_base_of_v<MixingOp, T> ||
                          std::is_same_v<T, Linear> || std::is_same_v<T, Input>,
                      "an op must derive from TokenwiseOp or MixingOp");
        if constexpr (std::is_base_of_v<Category, T>) {
          kernel(typed);
        } else {
          throw std::logic_error(std::string(T::kName) + " was scheduled in the wrong kind of stage");
        }
      },
      op);
}

}  // namespace edgeinfer
