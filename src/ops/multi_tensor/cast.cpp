#include "ops/multi_tensor/cast.h"

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/multi_tensor/multi_tensor_backends.h"
#include "ops/multi_tensor/table.h"

namespace ng::ops {

void cast_tensors(Program& program, std::string_view op, std::span<const ListedCast> casts) {
  std::vector<ListRow> rows;
  for (const auto& [values, codes, scale, amax, scale_inv] : casts) {
    const auto name = [&](const char* what) { return format("{} {}", what, rows.size()); };
    Check(op, name("input"), values).present().wide();
    Check(op, name("output"), codes).present().fp8().writable();
    require(codes.numel() == values.numel(), "{}: {} has shape {}, and its input {}. Pass as many elements.",
            op, name("output"), codes.shape, values.shape);
    Check(op, name("scale"), scale).present().scalar();
    Check(op, name("amax"), amax).present().scalar();
    Check(op, name("inverse scale"), scale_inv).present().scalar();
    rows.push_back({{{reshape(program, values, codes.shape), {}}}, {{codes, {}}, true}});
  }
  TablePlanner(program, std::move(rows), kListScaleRuns)
      .plan(Arguments<ListCastParams>(),
            [&](auto& args, const std::string& types, std::span<const size_t> numbers) {
              for (size_t row = 0; row < numbers.size(); ++row) {
                const ListedCast& given = casts[numbers[row]];
                args.bind(args->numbers[row].scale, given.scale);
                args.bind(args->numbers[row].amax, given.amax);
                args.bind(args->numbers[row].scale_inv, given.scale_inv);
              }
              if (!program.target().cuda) return program.call(args, cast_tensors_cpu);
              program.launch({"ops/multi_tensor/multi_tensor.cu", format("ng::cast_tensors<{}>", types),
                              args->table.chunks(), kTableThreads},
                             {args});
            });
}

}  // namespace ng::ops
