// Adds up the int32 results of several k-slices, which are in the layout of C.
#include "rknpu/layout.h"

namespace edgeinfer::rknpu {
namespace {

// Unsigned, so that a wrong result from the NPU cannot cause signed overflow.
using SumGroup = uint32_t __attribute__((vector_size(sizeof(int32_t) * kSumGroupSize), aligned(4), may_alias));
constexpr int kGroupsPerPanel = kPanel / kSumGroupSize;
constexpr int kGroupsPerCacheLine = kCacheLine / sizeof(SumGroup);
constexpr size_t kMaxSourcesPerPass = 4;

template <size_t kCount>
using SourceArray = std::array<const int32_t*, kCount>;

template <size_t kCount>
EDGEINFER_INLINE SumGroup add_sources(const SourceArray<kCount>& sources, size_t index) {
  SumGroup sum = {};
  EDGEINFER_UNROLL for (const int32_t* source : sources) sum += reinterpret_cast<const SumGroup*>(source)[index];
  return sum;
}

// Calls pass(SourceArray, is_first_pass) for successive groups of `sources`, each advanced by `offset` SumGroups.
template <class Pass>
void for_each_pass(std::span<const int32_t* const> sources, size_t offset, const Pass& pass) {
  for (size_t first = 0; first < sources.size(); first += kMaxSourcesPerPass) {
    auto run_pass = [&]<size_t kCount>(SourceArray<kCount> group) {
      for (size_t i = 0; i < kCount; ++i) group[i] = sources[first + i] + offset * kSumGroupSize;
      first == 0 ? pass(group, std::true_type()) : pass(group, std::false_type());
    };
    switch (sources.size() - first) {
      case 1:
        run_pass(SourceArray<1>());
        break;
      case 2:
        run_pass(SourceArray<2>());
        break;
      case 3:
        run_pass(SourceArray<3>());
        break;
      default:
        run_pass(SourceArray<kMaxSourcesPerPass>());
    }
  }
}

}  // namespace

void read_sums(std::span<const int32_t* const> sources, int m, int panel, Span rows, int32_t* sums) {
  const size_t stride = m;
  const size_t row_count = rows.size();
  SumGroup* const target = reinterpret_cast<SumGroup*>(sums);
  auto pass = [=](auto group_sources, auto is_first_pass) {
    // Reading four groups at a time fills whole cache lines of `sums`. Each group's next rows are prefetched, and
    // arrive while the caller scales these.
    for (size_t group = 0; group < kGroupsPerPanel; group += kGroupsPerCacheLine) {
      for (size_t row = 0; row < row_count; ++row) {
        const size_t prefetch_index = (group + row % kGroupsPerCacheLine) * stride + row_count + row;
        EDGEINFER_UNROLL for (const int32_t* source : group_sources) {
          __builtin_prefetch(source + prefetch_index * kSumGroupSize, 0, 2);
        }
        SumGroup line[kGroupsPerCacheLine];
        EDGEINFER_UNROLL for (int i = 0; i < kGroupsPerCacheLine; ++i) {
          line[i] = add_sources(group_sources, (group + i) * stride + row);
        }
        SumGroup* target_line = target + row * kGroupsPerPanel + group;
        EDGEINFER_UNROLL for (int i = 0; i < kGroupsPerCacheLine; ++i) {
          target_line[i] = is_first_pass ? line[i] : target_line[i] + line[i];
        }
      }
    }
  };
  for_each_pass(sources, panel * kGroupsPerPanel * stride + rows.begin, pass);
}

void accumulate_sums(std::span<const int32_t* const> sources, int m, int panel, int32_t* c) {
  const size_t group_count = kGroupsPerPanel * m;
  SumGroup* const target = reinterpret_cast<SumGroup*>(c) + panel * group_count;
  auto pass = [=](auto group_sources, auto is_first_pass) {
    for (size_t first = 0; first < group_count; first += kGroupsPerCacheLine) {
      SumGroup line[kGroupsPerCacheLine];
      EDGEINFER_UNROLL for (int i = 0; i < kGroupsPerCacheLine; ++i) line[i] = add_sources(group_sources, first + i);
      EDGEINFER_UNROLL for (int i = 0; i < kGroupsPerCacheLine; ++i) {
        target[first + i] = is_first_pass ? line[i] : target[first + i] + line[i];
      }
    }
  };
  for_each_pass(sources, panel * group_count, pass);
}

}  // namespace edgeinfer::rknpu
