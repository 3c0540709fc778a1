# Runs Stan's chains under `streamdiag watch`, and cuts their files with `streamdiag export`.

WATCH_SECONDS <- 0.1 # between looks at it
VERDICT_CODES <- c(0L, 3:7) # its exit codes that stand for a verdict
MOST_ITERATIONS <- 2^30 # Stan counts them, warm-up included, in an int
STAN_INIT_REMEDY <- "Give an init that differs between chains."

unique_name <- function(stem) paste0(strtrim(stem, 40L), "-", substr(new_token(), 1L, 8L))

# `commands` has each chain's program and arguments, and `files` the CSV file that each one writes.
# Their output goes to `folder`. Returns the run's id, its verdict if any, and the cut files.
watch_stan <- function(commands, files, folder, rule, name, locator, progress) {
  watch <- start_watch(commands, files, folder, rule, name, locator)
  on.exit(end_watch(watch))
  tryCatch(follow_watch(watch, progress), interrupt = function(interrupt) watch$interrupted <- TRUE)
  failure <- chain_failure(folder)
  if (is.null(watch$run)) {
    if (watch$interrupted) fail("sampler", "Stan was interrupted before its first draw.")
    fail(if (is.null(failure)) "input" else "sampler", failure %||% text_of(watch$log, 3L))
  }
  verdict <- verdict_if_any(watched_verdict(watch, !is.null(failure)))
  end_watch(watch)
  if (isTRUE(verdict$draws == 0)) {
    fail("sampler", failure %||% paste0("The run ended (", verdict$status, ") before every chain ",
                                        "had a draw after warm-up, so there is no result."))
  }
  if (!is.null(failure)) warning(printable(failure), call. = FALSE)
  report_verdict(verdict, progress)
  list(run = watch$run$id, verdict = verdict, files = export_stan(files, verdict))
}

start_watch <- function(commands, files, folder, rule, name, locator) {
  script <- file.path(folder, "chains.sh")
  writeLines(chains_script(commands, folder), script)
  unlink(files, expand = FALSE)
  watch <- list2env(parent = emptyenv(), list(
    name = name, locator = locator, folder = folder, log = file.path(folder, "watch.log"),
    earlier = runs_named(locator, name), interrupted = FALSE
  ))
  arguments <- c("watch", files, paste0("--name=", name), as_flags(rule), monitor_flag(locator),
                 "--", "sh", script)
  watch$process <- processx::process$new(find_command(), arguments, stdin = "|", stderr = watch$log,
                                         env = c("current", R_ADVICE))
  watch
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

runs_named <- function(locator, name) {
  runs <- Filter(function(run) run$name == name, ask(locator, "runs", name = name)$runs)
  vapply(runs, `[[`, "", "id")
}

# Returns when `watch` has ended or a chain has failed.
follow_watch <- function(watch, progress) {
  display <- NULL
  on.exit(if (!is.null(display)) end_progress(display))
  repeat {
    has_ended <- !watch$process$is_alive()
    watch$run <- watch$run %||% find_run(watch)
    if (has_ended || !is.null(chain_failure(watch$folder))) return()
    if (progress && !is.null(watch$run)) {
      display <- display %||% new_progress(watch$run)
      show_progress(display)
    }
    Sys.sleep(WATCH_SECONDS)
  }
}

# `watch` names its run once it has started it. Another run's verdict must never be taken for ours.
find_run <- function(watch) {
  if (!any(startsWith(readLines(watch$log, warn = FALSE), "Watching "))) return(NULL)
  new <- setdiff(runs_named(watch$locator, watch$name), watch$earlier)
  if (length(new) != 1L) {
    fail("input", "Another run named ", watch$name, " started at the same time. Give each its own ",
         "name, or none.")
  }
  open_run(watch$locator, new)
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
  files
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
