// The whole C API. core.h gives the conventions.
#ifndef NARROWGAUGE_NARROWGAUGE_H_
#define NARROWGAUGE_NARROWGAUGE_H_

#include "narrowgauge/activation.h"
#include "narrowgauge/attention.h"
#include "narrowgauge/conv.h"
#include "narrowgauge/core.h"
#include "narrowgauge/cross_entropy.h"
#include "narrowgauge/dropout.h"
#include "narrowgauge/fft_conv.h"
#include "narrowgauge/filter.h"
#include "narrowgauge/fp8_attention.h"
#include "narrowgauge/gemm.h"
#include "narrowgauge/grouped.h"
#include "narrowgauge/kv_cache.h"
#include "narrowgauge/modal.h"
#include "narrowgauge/multi_tensor.h"
#include "narrowgauge/norm.h"
#include "narrowgauge/optimizer.h"
#include "narrowgauge/permute.h"
#include "narrowgauge/qk_norm.h"
#include "narrowgauge/quantize.h"
#include "narrowgauge/rearrange.h"
#include "narrowgauge/rope.h"
#include "narrowgauge/router.h"
#include "narrowgauge/shard.h"
#include "narrowgauge/softmax.h"
#include "narrowgauge/statistics.h"

#endif  // NARROWGAUGE_NARROWGAUGE_H_
