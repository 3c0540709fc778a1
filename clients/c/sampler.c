/* Random-walk Metropolis for the mean and sd of normal data, stopped by `streamdiag pipe`.
 *
 * The whole client is in main(): print a header, print a row for each draw, and end when a line
 * arrives on standard input. README.md has the commands.
 */
#define _XOPEN_SOURCE 700

#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const double DATA[] = {4.2, 5.9, 3.1, 6.4, 5.0, 4.6, 7.3, 3.8, 5.5, 4.9, 6.1, 2.9};
enum { COUNT = sizeof DATA / sizeof *DATA };

/* The prior is flat in mu and in log sigma. */
static double log_density(double mu, double log_sigma) {
    double squares = 0;
    for (int i = 0; i < COUNT; i++) squares += (DATA[i] - mu) * (DATA[i] - mu);
    return -COUNT * log_sigma - squares / (2 * exp(2 * log_sigma));
}

static double uniform(double half_width) { return half_width * (2 * drand48() - 1); }

/* Never waits. It is also true if the pipe has gone. */
static int told_to_stop(void) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    return poll(&input, 1, 0) > 0;
}

int main(int argc, char **argv) {
    char *end = NULL;
    long seed = argc == 2 ? strtol(argv[1], &end, 10) : 0;
    if (argc != 2 || end == argv[1] || *end) {
        fprintf(stderr, "Usage: %s SEED, with another whole number for each chain\n", argv[0]);
        return 2;
    }
    srand48(seed);
    setvbuf(stdout, NULL, _IOLBF, 0); /* or a slow sampler's rows would wait in the buffer */

    double mu = uniform(10), log_sigma = uniform(2), density = log_density(mu, log_sigma);
    puts("lp__,mu,sigma");
    while (!told_to_stop()) {
        double new_mu = mu + uniform(1.1), new_log_sigma = log_sigma + uniform(0.6);
        double proposed = log_density(new_mu, new_log_sigma);
        if (log(drand48()) < proposed - density) {
            mu = new_mu;
            log_sigma = new_log_sigma;
            density = proposed;
        }
        printf("%.17g,%.17g,%.17g\n", density, mu, exp(log_sigma)); /* 17 digits lose nothing */
    }
    return 0;
}
