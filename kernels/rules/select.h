// From a rule's name to its code.

#ifndef GPUMEMD_KERNELS_RULES_SELECT_H_
#define GPUMEMD_KERNELS_RULES_SELECT_H_

#include <variant>

#include "kernels/rules/adagrad.h"
#include "kernels/rules/adam.h"
#include "kernels/rules/lamb.h"
#include "kernels/rules/momentum.h"
#include "kernels/rules/muon.h"

namespace gpumemd::kernels {

// Every pass over the state. Each back end builds its tile loop for each.
using AnyPass = std::variant<Adam, AmsGrad, Momentum, Adagrad, LambNorms,
                             LambWeights, MuonMomentum, MuonWeights>;

// Calls `body` with the rule's definition: its Prepare, and the state that it
// has. That converts to the pass that moves the weights. For Muon that is the
// pass for the tensors that are no matrices.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <typename Body>
GPUMEMD_PORTABLE void WithRule(Rule rule, Body&& body) {
  switch (rule) {
    case Rule::kAdam:
      return body(Adam{});
    case Rule::kSgd:
      return body(Sgd{});
    case Rule::kLamb:
      return body(LambWeights{});
    case Rule::kNovoGrad:
      return body(NovoGrad{});
    case Rule::kAdagrad:
      return body(Adagrad{});
    case Rule::kMuon:
      return body(Muon{});
  }
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_RULES_SELECT_H_
