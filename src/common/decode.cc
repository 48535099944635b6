#include "common/decode.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "common/buffers.h"
#include "common/format_table.h"

namespace jax_gemv {
namespace {

const NamedFormat& FormatNamed(std::string_view name) {
  const auto* found = std::ranges::find_if(
      kFormats, [&](const NamedFormat& each) { return SameName(each.name, name); });
  Require(found != std::end(kFormats), "unknown format '", name, "'");
  return *found;
}

Type SumTypeNamed(std::string_view name) {
  if (name == "float32") return Type::kF32;
  Require(name == "float64", "sum_dtype must be float32 or float64, not '", name, "'");
  return Type::kF64;
}

Structure StructureNamed(std::string_view name) {
  if (name == "symmetric") return Structure::kSymmetric;
  if (name == "hermitian") return Structure::kHermitian;
  Require(name == "gram", "unknown structure '", name, "'");
  return Structure::kGram;
}

LaunchParameters DecodeLaunch(const ffi::Dictionary& given) {
  LaunchParameters launch;
  for (auto entry = given.begin(); entry != given.end(); ++entry) {
    const auto value = given.get<int64_t>(entry);
    Require(value.has_value(), "the launch parameter '", *entry, "' must be an s64");
    launch.Add({*entry, *value});
  }
  return launch;
}

// The addresses that a buffer takes up.
struct Extent {
  Extent() = default;
  explicit Extent(const AnyBuffer& buffer)
      : begin(reinterpret_cast<uintptr_t>(buffer.untyped_data())),
        end(begin + buffer.size_bytes()) {}

  bool Overlaps(Extent other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
  bool operator==(const Extent&) const = default;

  uintptr_t begin = 0;
  uintptr_t end = 0;
};

// Hands out the operands by name. Kernels write results while they still read, so it refuses an
// operand that shares memory with one. Only `y` is read just before it is overwritten.
class Operands {
 public:
  Operands(ffi::RemainingArgs all, std::string_view names, const AnyBuffer& out, Extent scratch)
      : all_(all), out_type_(out.element_type()), out_(out), scratch_(scratch) {
    Require(!out_.Overlaps(scratch_), "out overlaps the scratch");
    while (!names.empty()) {
      Require(named_ < names_.size(), "the call has too many operands");
      const size_t length = std::ranges::find(names, ' ') - names.begin();
      names_[named_++] = names.substr(0, length);
      names.remove_prefix(std::min(length + 1, names.size()));
    }
  }

  bool Has(std::string_view name) const { return Position(name) < named_; }
  bool AllTaken() const { return taken_ == named_ && taken_ == all_.size(); }

  AnyBuffer Take(std::string_view name) {
    const size_t position = Position(name);
    const auto buffer = all_.get<AnyBuffer>(position);
    Require(position < named_ && buffer.has_value(), "the operand '", name, "' is missing");
    ++taken_;
    const Extent extent(*buffer);
    Require(!extent.Overlaps(out_) ||
                (name == "y" && extent == out_ && buffer->element_type() == out_type_),
            "out overlaps the operand '", name, "'");
    Require(!extent.Overlaps(scratch_), "the scratch overlaps the operand '", name, "'");
    return *buffer;
  }

 private:
  size_t Position(std::string_view name) const {
    size_t position = 0;
    while (position < named_ && !SameName(names_[position], name)) ++position;
    return position;
  }

  ffi::RemainingArgs all_;
  DataType out_type_;
  Extent out_;
  Extent scratch_;
  std::array<std::string_view, 14> names_;
  size_t named_ = 0;
  size_t taken_ = 0;
};

void DecodeVectors(const AnyBuffer& x, const AnyBuffer& out, Problem& p) {
  const auto in = x.dimensions();
  const auto result = out.dimensions();
  Require(in.size() == 3 && result.size() == 3, "x and out must have 3 dimensions, not ", in.size(),
          " and ", result.size());
  Require(Count(x) > 0 && Count(out) > 0, "x and out must not be empty");
  p.batch = result[0];
  p.vectors = result[1];
  p.outputs = result[2];
  p.depth = in[2];
  Require((in[0] == 1 || in[0] == p.batch) && in[1] == p.vectors, "x has ", in[0], " batches of ",
          in[1], " vectors, but out has ", p.batch, " of ", p.vectors);
  p.x = x.untyped_data();
  p.x_type = TypeOf(x, "x");
  p.x_batch_stride = in[0] == 1 ? 0 : p.vectors * p.depth;
  p.out = out.untyped_data();
  p.out_type = TypeOf(out, "out");

  const bool wide = p.sum_type == Type::kF64;
  Require((p.x_type == Type::kF64) == wide && (p.out_type == Type::kF64) == wide,
          "x and out must be f64 exactly when the sum is");
  Require(IsQuantized(p.packing) || p.x_type == p.sum_type || p.x_type == Type(p.packing),
          "x must be f32 or have a's type");
}

void DecodeMatrix(const AnyBuffer& a, const ffi::Dictionary& attributes, Problem& p) {
  p.a = a.untyped_data();
  p.transposed = Attribute<bool>(attributes, "transposed");
  p.row_stride = Attribute<int64_t>(attributes, "row_stride");
  p.matrix_stride = Attribute<int64_t>(attributes, "matrix_stride");
  p.stack = Attribute<int64_t>(attributes, "stack");

  int64_t weights = Count(a);
  if (IsQuantized(p.packing)) {
    const bool is_signed = a.element_type() == DataType::S8 && p.packing == Packing::kInt8;
    Require(a.element_type() == DataType::U8 || is_signed, "quantized codes must be stored as u8");
    weights *= 8 / LowBits(p.packing);
  } else if (a.element_type() == DataType::C64 || a.element_type() == DataType::C128) {
    const Packing parts = a.element_type() == DataType::C64 ? Packing::kF32 : Packing::kF64;
    Require(parts == Stored(p.packing), "a's type is not its format");
    weights *= 2;
  } else {
    Require(TypeOf(a, "a") == Type(Stored(p.packing)), "a's type is not its format");
  }
  Require(p.stack >= 1 && p.matrix_stride >= 0 && p.row_stride >= p.columns(), "a stack of ",
          p.stack, " with strides ", p.matrix_stride, " and ", p.row_stride, " can't hold rows of ",
          p.columns());
  // In 128 bits, since the attributes may hold any value.
  const auto extent = __int128_t{p.stack - 1} * p.matrix_stride +
                      __int128_t{p.rows() - 1} * p.row_stride + p.columns();
  Require(extent <= weights && p.row_stride <= weights && p.matrix_stride <= weights, p.stack,
          " matrices of ", p.rows(), " x ", p.columns(), " with strides ", p.matrix_stride, " and ",
          p.row_stride, " don't fit in the ", weights, " weights of a");
}

void DecodeScales(const AnyBuffer& a, Operands& operands, Problem& p) {
  const AnyBuffer scales = operands.Take("scales");
  const auto shape = scales.dimensions();
  Require(shape.size() >= 2 && Count(scales) > 0, "scales must have rows and groups");
  const int64_t rows = shape[shape.size() - 2];
  const int64_t groups = shape.back();
  p.scales = scales.untyped_data();
  if (p.format.exponent_scales) {
    Require(scales.element_type() == DataType::U8, "this format's scales must be u8 exponents");
  } else {
    p.scale_type = TypeOf(scales, "scales");
  }
  p.scale_row_stride = groups;
  const bool is_shared = shape.size() == 2 && p.format.subgroup == 0;
  p.scale_matrix_stride = is_shared ? 0 : rows * groups;
  p.scale_count = Count(scales);
  p.group_size = p.row_stride / groups;
  Require(p.scale_type != Type::kF64, "scales must be f32, bf16 or f16");
  Require(p.row_stride % groups == 0 && p.group_size % kBlock == 0, groups,
          " groups don't split a row of ", p.row_stride, " codes into multiples of ", kBlock);
  Require(p.format.span == 0 || p.group_size == p.format.span, "this format has a scale for every ",
          p.format.span, " codes, not ", p.group_size);
  Require(
      p.rows() <= rows && p.matrix_stride % p.row_stride == 0 &&
          p.matrix_stride / p.row_stride == rows &&
          (is_shared || __int128_t{p.stack} * p.scale_matrix_stride == Count(scales)) &&
          __int128_t{p.stack} * p.matrix_stride == __int128_t{Count(a)} * 8 / LowBits(p.packing),
      "the scales' ", rows, " rows of ", groups, " groups don't match the codes");
  if (p.format.has_offsets) {
    const AnyBuffer offsets = operands.Take("offsets");
    Require(offsets.element_type() == scales.element_type() && Count(offsets) == Count(scales),
            "offsets must have the scales' type and size");
    p.offsets = offsets.untyped_data();
  }
}

// The planes that run alongside the codes. `DecodeScales` has checked that the stack fills `a`.
void DecodePlanes(Operands& operands, Problem& p) {
  const auto take = [&](const char* name, int64_t row_bytes) -> const void* {
    if (row_bytes == 0) return nullptr;
    const AnyBuffer plane = operands.Take(name);
    const int64_t rows = p.stack * (p.matrix_stride / p.row_stride);
    Require(plane.element_type() == DataType::U8 && Count(plane) == rows * row_bytes &&
                plane.dimensions().size() >= 2 && plane.dimensions().back() == row_bytes,
            name, " must be ", rows, " rows of ", row_bytes, " u8");
    return plane.untyped_data();
  };
  p.high_bits = take("high_bits", p.row_stride * HighBits(p.packing) / 8);
  p.subscales = take("subscales", p.subscale_bytes(p.row_stride));
}

void DecodeIndex(Operands& operands, const ffi::Dictionary& attributes, Problem& p) {
  const AnyBuffer index = operands.Take("index");
  const bool has_places = operands.Has("places");
  const bool fits =
      has_places ? 1 <= Count(index) && Count(index) <= p.batch : Count(index) == p.batch;
  Require(index.element_type() == DataType::S32 && fits, "index must be ", p.batch,
          " elements of s32, or with places fewer");
  Require(p.stack <= INT32_MAX, "an index can't pick among ", p.stack, " matrices");
  p.index = index.typed_data<int32_t>();
  if (!has_places) return;
  const AnyBuffer places = operands.Take("places");
  Require(places.element_type() == DataType::S32 && Count(places) == 2 * p.batch, "places must be ",
          p.batch, " pairs of s32");
  const auto entries = Attribute<int64_t>(attributes, "entries");
  const auto step = Attribute<int64_t>(attributes, "entry_step");
  Require(std::min(entries, step) >= 1 && std::max({entries, step, Count(index)}) <= INT32_MAX,
          "an index can't pick among ", entries, " runs of ", step, " matrices");
  p.places = places.typed_data<int32_t>();
  p.index_count = static_cast<int32_t>(Count(index));
  p.entries = static_cast<int32_t>(entries);
  p.entry_step = static_cast<int32_t>(step);
}

void DecodeCutoffs(Operands& operands, const ffi::Dictionary& attributes, Problem& p) {
  const AnyBuffer rows = operands.Take("rows");
  Require(rows.element_type() == DataType::S32 && (Count(rows) == 1 || Count(rows) == p.batch),
          "rows must be 1 or ", p.batch, " elements of s32");
  Require(!operands.Has("alpha") && p.structure == Structure::kGeneral,
          "rows can't come with alpha or a structure");
  p.cutoffs = rows.typed_data<int32_t>();
  p.cutoff_stride = Count(rows) == 1 ? 0 : 1;
  p.cuts_depth = Attribute<bool>(attributes, "cuts_depth");
}

// The result has the length of x, so an attribute tells how many rows there are.
void DecodeGram(Operands& operands, const ffi::Dictionary& attributes, Problem& p) {
  Require(p.outputs == p.depth && !operands.Has("alpha"),
          "a Gram product's out has the length of x, and no alpha");
  p.outputs = Attribute<int64_t>(attributes, "outputs");
  Require(p.outputs >= 1, "a Gram product needs rows, but has ", p.outputs);
  if (!operands.Has("diagonal")) return;
  const AnyBuffer diagonal = operands.Take("diagonal");
  const bool shared = Count(diagonal) == p.outputs;
  Require(TypeOf(diagonal, "diagonal") == p.sum_type &&
              (shared || Count(diagonal) == __int128_t{p.batch} * p.vectors * p.outputs),
          "diagonal must have the sum's type, and ", p.outputs, " elements for each vector or all");
  p.diagonal = diagonal.untyped_data();
  p.diagonal_stride = shared ? 0 : p.outputs;
}

void DecodeEpilogue(Operands& operands, Problem& p) {
  const AnyBuffer alpha = operands.Take("alpha");
  Require(TypeOf(alpha, "alpha") == p.sum_type, "alpha must have the sum's type");
  Require(Count(alpha) == 1 || Count(alpha) == p.batch * p.vectors, "alpha has ", Count(alpha),
          " elements, but needs 1 or ", p.batch * p.vectors);
  p.alpha = alpha.untyped_data();
  p.scalar_stride = Count(alpha) == 1 ? 0 : 1;
  if (!operands.Has("beta")) return;

  const AnyBuffer beta = operands.Take("beta");
  Require(beta.element_type() == alpha.element_type() && Count(beta) == Count(alpha),
          "beta must have alpha's type and size");
  const AnyBuffer y = operands.Take("y");
  p.beta = beta.untyped_data();
  p.y = y.untyped_data();
  p.y_type = TypeOf(y, "y");
  Require((p.y_type == Type::kF64) == (p.sum_type == Type::kF64),
          "y must be f64 exactly when the sum is");
  Require(Count(y) == p.batch * p.vectors * p.outputs, "y has ", Count(y), " elements, but out ",
          p.batch * p.vectors * p.outputs);
}

}  // namespace

Call Decode(ffi::RemainingArgs all, ffi::RemainingRets results, ffi::Dictionary attributes) {
  Call call{};
  Problem& p = call.problem;
  call.kernel = Attribute<std::string_view>(attributes, "kernel");
  call.launch = DecodeLaunch(Attribute<ffi::Dictionary>(attributes, "launch"));
  const NamedFormat& format = FormatNamed(Attribute<std::string_view>(attributes, "format"));
  p.packing = format.packing;
  p.format = format.format;
  const auto sum_dtype = Attribute<std::string_view>(attributes, "sum_dtype");
  p.sum_type = SumTypeNamed(sum_dtype);
  if (p.sum_type == Type::kF64) p.packing = InF64(p.packing);
  Require(p.sum_type == TraitsOf(p.packing).sum_type, "no kernel sums ", format.name, " in ",
          sum_dtype);

  Require(results.size() == 1 || results.size() == 2, "a call has 1 or 2 results, not ",
          results.size());
  const AnyBuffer out = **results.get<AnyBuffer>(0);
  Extent scratch_extent;
  if (results.size() == 2) {
    const AnyBuffer scratch = **results.get<AnyBuffer>(1);
    Require(scratch.element_type() == DataType::U8, "scratch must be u8");
    call.scratch = scratch.untyped_data();
    call.scratch_bytes = Count(scratch);
    scratch_extent = Extent(scratch);
  }

  Operands operands(all, Attribute<std::string_view>(attributes, "operands"), out, scratch_extent);
  const AnyBuffer a = operands.Take("a");
  DecodeVectors(operands.Take("x"), out, p);
  if (attributes.contains("structure")) {
    p.structure = StructureNamed(Attribute<std::string_view>(attributes, "structure"));
  }
  if (p.structure == Structure::kGram) DecodeGram(operands, attributes, p);
  DecodeMatrix(a, attributes, p);
  if (IsQuantized(p.packing)) {
    DecodeScales(a, operands, p);
    DecodePlanes(operands, p);
    p.rounds_x = attributes.contains("rounds_x") && Attribute<bool>(attributes, "rounds_x");
  }
  if (operands.Has("index")) {
    DecodeIndex(operands, attributes, p);
  } else {
    Require(p.stack == p.batch, "a batch of ", p.batch, " needs as many matrices, not ", p.stack);
  }
  if (operands.Has("rows")) DecodeCutoffs(operands, attributes, p);
  if (operands.Has("alpha")) DecodeEpilogue(operands, p);
  Require(operands.AllTaken(), "the call has too many operands");
  return call;
}

}  // namespace jax_gemv
