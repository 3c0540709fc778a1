# What can be checked with no monitor. The project's own tests run the package against a real one.
library(streamdiag)

message_of <- function(call) tryCatch(call, streamdiag_error = conditionMessage)

stopifnot(
  identical(unclass(sd_rule(ess = 9, max_time = as.difftime(2, units = "mins"))),
            list(ess = 9, max_time = 120)),
  identical(sd_rule(ess = c(400, tau = 4000))$ess, list(tau = 4000, "*" = 400)),
  vapply(list(c(1, 2), c(a = 1, a = 2), c(a = NA), "9", list(a = 1:2), numeric()), function(bad) {
    grepl("one for each pattern", message_of(sd_rule(within = bad)))
  }, NA),
  grepl("string for each column", message_of(sd_start("run", 1:2))),
  grepl("whole number", message_of(sd_start("run", "a", chains = 1.5))),
  grepl("sd_rule", message_of(sd_start("run", "a", rule = list(ess = 9)))),
  grepl("is an address", message_of(sd_open("run", monitor = "tcp://127.0.0.1:1"))),
  grepl("sd_chain", message_of(sd_push(1, 2)))
)

file <- tempfile()
for (text in c("", "[1]", "{}", '{"address": "tcp://127.0.0.1:1"}')) {
  writeLines(text, file)
  stopifnot(grepl("not a connection file", message_of(sd_open("run", monitor = file))))
}
