#include "cpu/attention_call.h"

#include <algorithm>

#include "common/buffers.h"

namespace jax_gemv::cpu {
namespace {

class Reader {
 public:
  Reader(ffi::RemainingArgs operands, const ffi::Dictionary& attributes, const Attention& a,
         size_t batch_axes)
      : operands_(operands), attributes_(attributes), a_(a), batch_axes_(batch_axes) {}

  AnyBuffer Next(const char* name) {
    const auto buffer = operands_.get<AnyBuffer>(taken_++);
    Require(buffer.has_value(), "the operand '", name, "' is missing");
    return *buffer;
  }

  // `width` elements are read from each place that the strides lead to.
  template <typename T>
  void Locate(const char* name, const AnyBuffer& buffer, std::initializer_list<int64_t> inner,
              int64_t width, Strided<T>& array) const {
    const auto strides = Attribute<ffi::Span<const int64_t>>(attributes_, name);
    Require(strides.size() == batch_axes_ + inner.size(), name, " has ", strides.size(),
            " strides");
    __int128_t extent = width;
    for (size_t i = 0; i < strides.size(); ++i) {
      const size_t axis = kMostBatchAxes - batch_axes_ + i;
      const bool is_inner = i >= batch_axes_;
      Require(strides[i] >= 0 && strides[i] <= Count(buffer), name, " has the stride ", strides[i]);
      (is_inner ? array.inner[i - batch_axes_] : array.batch[axis]) = strides[i];
      const int64_t size = is_inner ? inner.begin()[i - batch_axes_] : a_.batch_shape[axis];
      extent += __int128_t{size - 1} * strides[i];
    }
    Require(extent <= Count(buffer), name, " doesn't fit in its ", Count(buffer), " elements");
    array.data = static_cast<const T*>(buffer.untyped_data());
  }

  template <typename T>
  void Optional(const char* name, DataType type, std::initializer_list<int64_t> inner,
                Strided<T>& array) {
    if (!attributes_.contains(name)) return;
    const AnyBuffer buffer = Next(name);
    Require(buffer.element_type() == type, name, " has the wrong type");
    Locate(name, buffer, inner, 1, array);
  }

 private:
  ffi::RemainingArgs operands_;
  const ffi::Dictionary& attributes_;
  const Attention& a_;
  size_t batch_axes_;
  size_t taken_ = 0;
};

int64_t Size(const ffi::Dictionary& attributes, const char* name, int64_t least) {
  const auto size = Attribute<int64_t>(attributes, name);
  Require(least <= size && size <= INT32_MAX, name, " can't be ", size);
  return size;
}

}  // namespace

Attention CheckedAttention(ffi::RemainingArgs operands, ffi::RemainingRets results,
                           const ffi::Dictionary& attributes) {
  Require(results.size() == 1, "attention has one result, not ", results.size());
  const AnyBuffer out = **results.get<AnyBuffer>(0);
  const auto shape = out.dimensions();
  Require(out.element_type() == DataType::F32 && Count(out) > 0 && shape.size() >= 3 &&
              shape.size() <= 3 + kMostBatchAxes,
          "out must be f32 and not empty, with up to ", kMostBatchAxes, " batch axes");
  const size_t batch_axes = shape.size() - 3;

  Attention a{};
  a.batch_shape.fill(1);
  std::copy_n(shape.begin(), batch_axes, a.batch_shape.end() - batch_axes);
  a.tokens = shape[batch_axes];
  a.heads = shape[batch_axes + 1];
  a.size = shape[batch_axes + 2];
  a.batch = Count(out) / (a.tokens * a.heads * a.size);
  a.out = out.typed_data<float>();
  a.layers = Size(attributes, "layers", 1);
  a.value_layers = Size(attributes, "value_layers", 1);
  a.slots = Size(attributes, "slots", 1);
  a.kv_heads = Size(attributes, "kv_heads", 1);
  a.before = Size(attributes, "before", INT32_MIN);
  a.after = Size(attributes, "after", INT32_MIN);
  Require(a.heads % a.kv_heads == 0, a.heads, " heads can't share ", a.kv_heads, " keys");

  Reader reader(operands, attributes, a, batch_axes);
  const AnyBuffer key = reader.Next("key");
  const AnyBuffer query = reader.Next("query");
  const AnyBuffer value = reader.Next("value");
  Require(query.element_type() == DataType::F32 && Count(query) == Count(out),
          "query must be f32, and as large as out");
  a.query = query.typed_data<float>();
  a.cache_type = TypeOf(key, "key");
  Require(a.cache_type != Type::kF64 && value.element_type() == key.element_type(),
          "key and value must both be f32, bf16 or f16");
  reader.Locate("key", key, {a.layers, a.slots, a.kv_heads}, a.size, a.key);
  reader.Locate("value", value, {a.value_layers, a.slots, a.kv_heads}, a.size, a.value);
  reader.Optional("index", DataType::S32, {}, a.index);
  a.value_index = a.index;
  reader.Optional("value_index", DataType::S32, {}, a.value_index);
  reader.Optional("bias", DataType::F32, {a.heads, a.tokens, a.slots}, a.bias);
  reader.Optional("mask", DataType::PRED, {a.heads, a.tokens, a.slots}, a.mask);
  reader.Optional("token_counts", DataType::S32, {}, a.token_counts);
  reader.Optional("slot_counts", DataType::S32, {}, a.slot_counts);
  return a;
}

}  // namespace jax_gemv::cpu
