# Batches that the monitor has not acknowledged, oldest first: in memory, then on disk.
#
# A batch is a list of two raw vectors, `header` and `payload`. Those in memory are numbered:
# [kept, first) are acknowledged but kept a little longer, and [first, end) are not.

MEMORY_BYTES <- 32 * 2^20
SEGMENT_BYTES <- 4 * 2^20
OVERHEAD_BYTES <- 1000 # of a batch's R objects
# What a monitor acknowledged but had not synced is gone if its machine loses power.
KEEP_SECONDS <- 15
KEEP_BYTES <- 16 * 2^20

new_outbox <- function() {
  list2env(parent = emptyenv(), list(
    batches = new.env(parent = emptyenv()), kept = 1, first = 1, end = 1,
    waiting_bytes = 0, kept_bytes = 0, folder = NULL,
    segments = character(), segments_made = 0, segment_bytes = Inf
  ))
}

batch_bytes <- function(batch) length(batch$payload) + OVERHEAD_BYTES

# A batch's name in `batches`. R never frees a name, so names are reused. MEMORY_BYTES and KEEP_BYTES
# allow far fewer than 2^17 batches at once.
slot <- function(number) whole(number %% 2^17)

batch_at <- function(box, number) box$batches[[slot(number)]]

is_empty <- function(box) box$first == box$end && !length(box$segments)

# FALSE if the batch has to go to disk and cannot.
outbox_add <- function(box, batch) {
  if (!length(box$segments) && box$waiting_bytes < MEMORY_BYTES) {
    keep_in_memory(box, batch)
    return(TRUE)
  }
  if (!make_folder(box)) return(FALSE)
  if (box$segment_bytes >= SEGMENT_BYTES) {
    box$segments_made <- box$segments_made + 1
    name <- sprintf("later-%09.0f.batches", box$segments_made)
    box$segments <- c(box$segments, file.path(box$folder, name))
    box$segment_bytes <- 0
  }
  written <- append_batches(box$segments[length(box$segments)], list(batch))
  # Nothing may follow a batch that a full disk cut short.
  box$segment_bytes <- if (written) box$segment_bytes + batch_bytes(batch) else Inf
  written
}

keep_in_memory <- function(box, batch) {
  box$batches[[slot(box$end)]] <- batch
  box$end <- box$end + 1
  box$waiting_bytes <- box$waiting_bytes + batch_bytes(batch)
}

# The oldest batch has its reply, which makes room for some from the disk.
outbox_pop <- function(box) {
  bytes <- batch_bytes(batch_at(box, box$first))
  box$batches[[slot(box$first)]]$answered <- now()
  box$first <- box$first + 1
  box$waiting_bytes <- box$waiting_bytes - bytes
  box$kept_bytes <- box$kept_bytes + bytes
  forget_old(box)
  refill(box)
}

forget_old <- function(box) {
  while (box$kept < box$first) {
    oldest <- batch_at(box, box$kept)
    if (box$kept_bytes <= KEEP_BYTES && since(oldest$answered) <= KEEP_SECONDS) break
    box$batches[[slot(box$kept)]] <- NULL
    box$kept <- box$kept + 1
    box$kept_bytes <- box$kept_bytes - batch_bytes(oldest)
  }
}

refill <- function(box) {
  while (length(box$segments) && box$waiting_bytes < MEMORY_BYTES / 2) {
    for (batch in read_batches(box$segments[1L])) keep_in_memory(box, batch)
    unlink(box$segments[1L], expand = FALSE)
    box$segments <- box$segments[-1L]
    if (!length(box$segments)) box$segment_bytes <- Inf
  }
  if (!is.null(box$folder) && is_empty(box)) {
    unlink(box$folder, recursive = TRUE, expand = FALSE)
    box$folder <- NULL
  }
}

# Count the acknowledged batches that are still kept as unsent again.
outbox_restore <- function(box) {
  box$first <- box$kept
  box$waiting_bytes <- box$waiting_bytes + box$kept_bytes
  box$kept_bytes <- 0
}

# Put on disk what is only in memory. Returns the folder that then has everything, or NULL.
outbox_save <- function(box) {
  if (!make_folder(box)) return(NULL)
  waiting <- lapply(seq(box$first, length.out = box$end - box$first), batch_at, box = box)
  draft <- file.path(box$folder, "draft")
  on.exit(unlink(draft, expand = FALSE))
  is_saved <- append_batches(draft, waiting) &&
    file.rename(draft, file.path(box$folder, "first.batches"))
  if (is_saved) box$folder
}

# Not under tempdir(), which R deletes at exit.
make_folder <- function(box) {
  if (is.null(box$folder)) {
    home <- Sys.getenv("STREAMDIAG_HOME")
    if (!nzchar(home)) home <- tools::R_user_dir("streamdiag")
    box$folder <- file.path(normalizePath(home, mustWork = FALSE), "unsent",
                            paste0("draws-", new_token()))
  }
  dir.exists(box$folder) ||
    dir.create(box$folder, showWarnings = FALSE, recursive = TRUE, mode = "0700")
}

# The layout that `streamdiag deliver` reads. R may not notice a short write, but the size shows it.
append_batches <- function(path, batches) {
  size <- max(0, file.size(path), na.rm = TRUE)
  tryCatch(suppressWarnings({
    file <- file(path, "ab")
    tryCatch(for (batch in batches) {
      sizes <- c(length(batch$header), length(batch$payload))
      writeBin(c(writeBin(sizes, raw(), 4L, "little"), batch$header), file)
      writeBin(batch$payload, file)
      size <- size + 8 + sum(sizes)
    }, finally = close(file))
    isTRUE(file.size(path) == size)
  }), error = function(unwritable) FALSE)
}

# Stops at a batch that was cut short. The monitor reports whatever is then missing as a gap.
read_batches <- function(path) {
  if (file.access(path, 4L) != 0L) return(list())
  file <- file(path, "rb")
  on.exit(close(file))
  batches <- list()
  while (length(sizes <- readBin(file, "integer", 2L, 4L, endian = "little")) == 2L) {
    batch <- list(header = readBin(file, "raw", sizes[1L]),
                  payload = readBin(file, "raw", sizes[2L]))
    if (any(lengths(batch) != sizes)) break
    batches[[length(batches) + 1L]] <- batch
  }
  batches
}
