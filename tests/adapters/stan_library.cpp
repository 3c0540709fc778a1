// The part of BridgeStan's C interface that nutpie calls, over a model that stanc has translated.
// BridgeStan's Python package downloads its C++ sources on first use, which tests must not do.
#include <stan/io/json/json_data.hpp>
#include <boost/algorithm/string/join.hpp>
#include "model.hpp"

struct Model {
  stan_model stan;
  std::string names, unconstrained_names;
  int size;
};

extern "C" {
int bs_major_version = 2, bs_minor_version = 7, bs_patch_version = 0;

Model* bs_model_construct(const char* data, unsigned seed, char**) {
  std::istringstream text(data && *data ? data : "{}");
  stan::json::json_data context(text);
  auto* model = new Model{stan_model(context, seed)};
  std::vector<std::string> names, unconstrained;
  model->stan.constrained_param_names(names);
  model->stan.unconstrained_param_names(unconstrained, false, false);
  model->names = boost::join(names, ",");
  model->unconstrained_names = boost::join(unconstrained, ",");
  model->size = names.size();
  return model;
}
void bs_model_destruct(Model* model) { delete model; }
void bs_free_error_msg(char* message) { free(message); }
const char* bs_model_info(Model*) { return "STAN_THREADS=true"; }
const char* bs_param_names(Model* model, bool, bool) { return model->names.c_str(); }
const char* bs_param_unc_names(Model* model) { return model->unconstrained_names.c_str(); }
int bs_param_num(Model* model, bool, bool) { return model->size; }
int bs_param_unc_num(Model* model) { return model->stan.num_params_r(); }
stan::rng_t* bs_rng_construct(unsigned seed, char**) {
  return new stan::rng_t(stan::services::util::create_rng(seed, 0));
}
void bs_rng_destruct(stan::rng_t* rng) { delete rng; }

// nutpie looks these up, and never calls them.
#define UNUSED(name) void name() { abort(); }
UNUSED(bs_name) UNUSED(bs_param_unconstrain) UNUSED(bs_param_unconstrain_json)
UNUSED(bs_log_density) UNUSED(bs_log_density_hessian) UNUSED(bs_log_density_hessian_vector_product)
int bs_set_print_callback(void*, char**) { return 0; }

int bs_param_constrain(Model* model, bool, bool, double* point, double* out, stan::rng_t* rng,
                       char**) {
  Eigen::VectorXd values, at = Eigen::VectorXd::Map(point, bs_param_unc_num(model));
  model->stan.write_array(*rng, at, values);
  std::copy_n(values.data(), values.size(), out);
  return 0;
}

int bs_log_density_gradient(Model* model, bool, bool, double* point, double* density, double* out,
                            char** error) {
  static thread_local stan::math::ChainableStack stack;
  Eigen::VectorXd gradient, at = Eigen::VectorXd::Map(point, bs_param_unc_num(model));
  try {
    auto log_density = [&](auto x) { return model->stan.log_prob_propto_jacobian(x, nullptr); };
    stan::math::gradient(log_density, at, *density, gradient);
  } catch (const std::exception& problem) {
    *error = strdup(problem.what());
    return -1;
  }
  std::copy_n(gradient.data(), gradient.size(), out);
  return 0;
}
}
