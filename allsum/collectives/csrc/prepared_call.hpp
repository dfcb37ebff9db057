// `PlanCache::run` in steps, for a call that runs later, on another stream or on another thread.
#pragma once

#include "collectives/csrc/plans.hpp"

namespace allsum::collectives {

class PreparedCall : public Object<PreparedCall> {
 public:
  Ref init(Arguments arguments) {
    PlanCache& cache = PlanCache::of(arguments[0]);
    calls_ = cache.calls_;
    invocation_.emplace(Calls::of(calls_), arguments[2], arguments.from(3).size);
    plan_ = cache.prepare(arguments.from(1), *invocation_);
    return Py_None;
  }

  Ref plan(Arguments) { return plan_->python; }
  Ref arrays(Arguments) { return invocation_->arrays(); }
  Ref results(Arguments) { return invocation_->results(*plan_); }

  Ref reserve(Arguments) {
    site_ = Site::of_caller();
    reservation_ = std::make_unique<Calls::Claim>(Calls::of(calls_), plan_->resources, true);
    return Py_None;
  }

  Ref cancel(Arguments) { return reservation_.reset(), Py_None; }

  Ref run(Arguments arguments) {
    invocation_->set_stream(arguments[0]);
    if (std::unique_ptr<Calls::Claim> claim = std::move(reservation_)) {
      Adoption adoption(site_);
      claim->take();
      invocation_->run(*plan_, true);
    } else {
      invocation_->run(*plan_);
    }
    return results(arguments);
  }

 private:
  struct Adoption {
    explicit Adoption(const Site& site) { Site::adopted = &site; }
    ~Adoption() { Site::adopted = nullptr; }
  };

  Ref calls_;
  std::shared_ptr<Plan> plan_;
  std::optional<Invocation> invocation_;
  std::unique_ptr<Calls::Claim> reservation_;
  Site site_;
};

}  // namespace allsum::collectives
