data {
  int<lower=1> J;
  vector[J] y;
  vector<lower=0>[J] sigma;
  int<lower=0, upper=1> centred;
}
parameters {
  real mu;
  real<lower=0> tau;
  vector[J] raw;
}
transformed parameters {
  vector[J] theta = centred ? raw : mu + tau * raw;
}
model {
  mu ~ normal(0, 5);
  tau ~ cauchy(0, 5);
  raw ~ normal(centred ? mu : 0, centred ? tau : 1);
  y ~ normal(theta, sigma);
}
