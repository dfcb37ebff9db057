// The compiled call path: what every call does on the host. call_path.pyi documents what Python sees of it.
#include "collectives/csrc/clock.hpp"
#include "collectives/csrc/prepared_call.hpp"
#include "kernels/csrc/operation.hpp"

using allsum::kernels::KernelRunner, allsum::kernels::Operation;
using namespace allsum::collectives;
using namespace allsum::runtime;

static PyMethodDef functions[] = {
    function<Arrays::view>("view"),
    function<Arrays::set_describer>("set_describer"),
    function<Arrays::learn>("learn"),
    function<Arrays::are_plain>("are_plain"),
    function<python_stream_handle>("stream_handle"),
    function<stream_is_capturing>("is_capturing"),
    function<python_allocation_id>("allocation_id"),
    function<Launch::together>("launch_together"),
    function<join_streams>("join_streams"),
    function<record_event>("record_event"),
    function<wait_event>("wait_event"),
    function<is_event_done>("is_event_done"),
    function<encode_signature>("encode_signature"),
    function<pack_place>("pack_place"),
    function<pack_extent>("pack_extent"),
    function<pack_message>("pack_message"),
    function<Site::caller>("caller"),
    function<Site::is_background>("is_background"),
    function<Clock::attach>("attach_clock"),
    function<Clock::detach>("detach_clock"),
    {},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "allsum.runtime.call_path", nullptr, -1, functions};

PyMODINIT_FUNC PyInit_call_path() {
  return at_boundary([] {
    Ref module = own(PyModule_Create(&definition));
    checked(PyModule_AddIntConstant(module, "AXES_BITS", kAxesBits));
    checked(PyModule_AddIntConstant(module, "LENGTH_BITS", kLengthBits));
    Launch::define(module, "allsum.runtime.call_path.Launch",
                   {Launch::method<&Launch::with_fields>("__call__"), Launch::method<&Launch::packed>("packed")});
    StreamOrder::define(module, "allsum.runtime.call_path.StreamOrder", {StreamOrder::method<&StreamOrder::run>("run")});
    KernelRunner::define(module, "allsum.runtime.call_path.KernelRunner", {KernelRunner::method<&KernelRunner::python_run>("__call__")});
    Operation::define(module, "allsum.runtime.call_path.Operation", {Operation::method<&Operation::run>("__call__")});
    Calls::define(module, "allsum.runtime.call_path.Calls",
                  {
                      Calls::method<&Calls::python_enter>("enter"),
                      Calls::method<&Calls::python_in_handler>("in_handler"),
                      Calls::method<&Calls::alert>("alert"),
                      Calls::method<&Calls::continue_call>("continue_call"),
                      Calls::method<&Calls::count>("count"),
                      Calls::method<&Calls::serial>("serial"),
                      Calls::method<&Calls::entry>("entry"),
                      Calls::method<&Calls::has_captured>("has_captured"),
                      Calls::method<&Calls::is_nested>("is_nested"),
                      Calls::method<&Calls::forget_turns>("forget_turns"),
                      Calls::method<&Calls::totals>("totals"),
                      Calls::method<&Calls::stop_counting>("stop_counting"),
                      Calls::method<&Calls::set_tracer>("set_tracer"),
                      Calls::method<&Calls::trace_wait>("trace_wait"),
                  });
    Turn::define(module, "allsum.runtime.call_path.Turn",
                 {Turn::method<&Turn::take>("__enter__"), Turn::method<&Turn::give_back>("__exit__")});
    FixedPlan::define(module, "allsum.runtime.call_path.FixedPlan", {FixedPlan::method<&FixedPlan::run>("run")});
    PlanCache::define(module, "allsum.runtime.call_path.PlanCache",
                      {
                          PlanCache::method<&PlanCache::run>("run"),
                          PlanCache::method<&PlanCache::run_step>("run_step"),
                          PlanCache::method<&PlanCache::set_segments>("set_segments"),
                          PlanCache::method<&PlanCache::set_capture>("set_capture"),
                          PlanCache::method<&PlanCache::clear>("clear"),
                      });
    PreparedCall::define(module, "allsum.runtime.call_path.PreparedCall",
                         {
                             PreparedCall::method<&PreparedCall::plan>("plan"),
                             PreparedCall::method<&PreparedCall::arrays>("arrays"),
                             PreparedCall::method<&PreparedCall::results>("results"),
                             PreparedCall::method<&PreparedCall::reserve>("reserve"),
                             PreparedCall::method<&PreparedCall::cancel>("cancel"),
                             PreparedCall::method<&PreparedCall::run>("run"),
                         });
    return module;
  });
}
