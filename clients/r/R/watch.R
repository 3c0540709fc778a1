# Runs Stan's chains under `streamdiag watch`, and cuts their files with `streamdiag export`.

WATCH_SECONDS <- 0.1 # between checks on that command
TUNING_SECONDS <- 10 # between checks for the end of warm-up
VERDICT_CODES <- c(0L, 3:7) # its exit codes that stand for a verdict
MOST_ITERATIONS <- 2^30 # Stan counts them, warm-up included, in an int
STAN_INIT_REMEDY <- "Give an init that differs between chains."

unique_name <- function(stem) paste0(strtrim(stem, 40L), "-", substr(new_token(), 1L, 8L))

# The draws that Stan is asked for, which leave room for a budget that is raised. There is a bound,
# since nothing else ends the chains while the monitor is away.
stan_length <- function(rule) max(1e6, 10 * (rule$max_draws %||% Inf))

# Samples to the verdict, and cuts the files to it. Returns the run's id, and its verdict if any.
# The chains' output goes to `folder`. The `plan` is a list of:
#   commands, files    each chain's program and arguments, and the CSV file that it writes
#   brief_commands()   the same commands, for one draw
#   setup              from stan_setup()
#   is_tuned           whether the chains are given the earlier run's tuning
#   new_warmup         their iterations of warm-up, if they go on from a run and must tune again
watch_stan <- function(plan, driver, folder) {
  earlier <- driver$earlier
  held <- if (!is.null(earlier)) held_draws(earlier)
  watch <- start_watch(plan, driver, folder)
  on.exit(end_watch(watch))
  tryCatch(follow_watch(watch, driver$progress),
           interrupt = function(interrupt) watch$interrupted <- TRUE)
  failure <- chain_failure(folder)
  if (is.null(watch$run)) {
    if (watch$interrupted) fail("sampler", "Stan was interrupted before its first draw.")
    fail(if (is.null(failure)) "input" else "sampler", failure %||% text_of(watch$log, 3L))
  }
  verdict <- verdict_if_any(watched_verdict(watch, !is.null(failure)))
  end_watch(watch)
  check_has_draws(verdict$draws, verdict, failure)
  if (!is.null(failure)) warn(failure)
  if (!is.null(verdict)) save_tuning(watch)
  report_verdict(verdict, driver$progress)
  if (!is.null(earlier)) keeping_draws(plan$files, {
    # The held draws may be all that is needed, but they must go in a file with Stan's comments.
    if (isTRUE(verdict$draws <= earlier$held) && is.null(stan_state(plan$files))) {
      for (words in plan$brief_commands()) processx::run(words[1L], words[-1L])
    }
    insert_held(plan$files, held, if (plan$is_tuned) plan$setup$warmup)
  })
  export_stan(plan$files, verdict)
  list(run = watch$run$id, verdict = verdict)
}

start_watch <- function(plan, driver, folder) {
  locator <- new_locator(driver$monitor)
  script <- file.path(folder, "chains.sh")
  writeLines(chains_script(plan$commands, folder), script)
  unlink(plan$files, expand = FALSE)
  watch <- list2env(parent = emptyenv(), list(
    plan = plan, earlier = driver$earlier, locator = locator, folder = folder,
    log = file.path(folder, "watch.log"), interrupted = FALSE, looked = now(),
    has_saved = plan$is_tuned || plan$setup$program != "CmdStan" # RStan takes no metric
  ))
  flags <- as_flags(c(unclass(driver$rule), name = driver$name,
                      continue_from = driver$earlier$run$id))
  arguments <- c("watch", plan$files, flags, monitor_flag(locator), "--", "sh", script)
  watch$process <- processx::process$new(find_command(), arguments, stdin = "|", stderr = watch$log,
                                         env = c("current", R_ADVICE))
  watch
}

# The tuning is saved soon after warm-up, since R may be killed before the verdict.
save_tuning <- function(watch) {
  watch$looked <- now()
  if (watch$has_saved || is.null(state <- stan_state(watch$plan$files))) return()
  watch$has_saved <- TRUE
  save_with_run(watch$run, "state", state)
}

# The script's input is a pipe from R, and it ends the chains when that closes, even if R is killed.
# It has a process group of its own, which is what `kill 0` signals.
chains_script <- function(commands, folder) {
  chain <- seq_along(commands)
  path <- function(kind) shQuote(chain_file(folder, kind, chain))
  c("exec 3<&0; chains=",
    "(read -r line <&3; kill 0) & guard=$!",
    sprintf('(%s >%s 2>%s || echo $? >%s) & chains="$chains $!"',
            vapply(commands, function(words) paste(shQuote(words), collapse = " "), ""),
            path("out"), path("err"), path("failed")),
    "wait $chains",
    "kill $guard")
}

chain_file <- function(folder, kind, chain) file.path(folder, paste0(chain, ".", kind))

# A sentence on the first chain that has failed, or NULL.
chain_failure <- function(folder) {
  failed <- list.files(folder, "[.]failed$")
  if (!length(failed)) return(NULL)
  chain <- tools::file_path_sans_ext(failed[1L])
  said <- vapply(chain_file(folder, c("err", "out"), chain), text_of, "", lines = 6L)
  paste("Stan's chain", chain, "failed.", c(said[nzchar(said)], "")[1L])
}

# Returns when `watch` has ended or a chain has failed.
follow_watch <- function(watch, progress) {
  display <- NULL
  on.exit(if (!is.null(display)) end_progress(display))
  repeat {
    has_ended <- !watch$process$is_alive()
    if (is.null(watch$run)) find_run(watch)
    if (has_ended || !is.null(chain_failure(watch$folder))) return()
    if (!is.null(watch$run) && since(watch$looked) > TUNING_SECONDS) save_tuning(watch)
    if (progress && !is.null(watch$run)) {
      display <- display %||% new_progress(watch$run)
      show_progress(display)
    }
    Sys.sleep(WATCH_SECONDS)
  }
}

# `watch` gives its run's id once it has started it.
find_run <- function(watch) {
  said <- grep("^Watching .* whose id is .*[.]$", readLines(watch$log, warn = FALSE), value = TRUE)
  if (!length(said)) return()
  watch$run <- open_run(watch$locator, sub(".* (.*)[.]$", "\\1", said[1L]))
  check_held(watch$run, watch$earlier)
  save_with_run(watch$run, "setup", watch$plan$setup)
  if (!is.null(watch$plan$new_warmup) && !watch$run$state$stop) {
    report_new_warmup(watch$plan$setup$program, watch$earlier, watch$plan$new_warmup)
  }
}

watched_verdict <- function(watch, has_failed) {
  if (watch$interrupted || has_failed) return(sd_stop(watch$run))
  if (!watch$process$get_exit_status() %in% VERDICT_CODES) {
    fail("monitor", "`streamdiag watch` failed. ", text_of(watch$log, 1L))
  }
  sd_verdict(watch$run)
}

end_watch <- function(watch) {
  if (isTRUE(watch$is_ended)) return()
  watch$is_ended <- TRUE
  close(watch$process$get_input_connection())
  watch$process$wait(10000)
  watch$process$kill()
}

# Replaces each file with a copy that is cut to the verdict, or else to the draws that all have.
export_stan <- function(files, verdict) {
  folder <- tempfile("streamdiag-", dirname(files[1L]))
  on.exit(unlink(folder, recursive = TRUE, expand = FALSE))
  range <- if (!is.null(verdict)) as_flags(unclass(verdict)[c("burn_in", "draws")])
  keeping_draws(files, run_command(c("export", files, range, "--out", folder), "sampler"))
  copies <- list.files(folder, "[.]csv$", full.names = TRUE)
  copies <- copies[order(chain_id(copies))][rank(chain_id(files))]
  for (ending in c("_config.json", "_metric.json")) {
    wanted <- file.exists(beside(files, ending)) & file.exists(beside(copies, ending))
    file.rename(beside(copies, ending)[wanted], beside(files, ending)[wanted])
  }
  file.rename(copies, files)
}

chain_id <- function(files) as.integer(sub(".*[-_]([0-9]+)[.]csv$", "\\1", files))

beside <- function(files, ending) paste0(tools::file_path_sans_ext(files), ending)

# Whatever fails after the sampling, the user must learn where its draws are.
keeping_draws <- function(files, expression) {
  tryCatch(expression, error = function(error) fail_with_draws(error, files))
}

fail_with_draws <- function(error, files) {
  fail("sampler", one_line(conditionMessage(error)), " Stan's draws are in ", toString(files),
       if (startsWith(files[1L], normalizePath(tempdir()))) ", until R exits", ".")
}
