// The tuned constants of the CPU back end, each with what it trades.
//
// They were measured on AMD's Zen 3 and Zen 5 and on Intel's Emerald Rapids. Only those under
// "The order of sums" change any result's bits.
#pragma once

#include "rankops/core/index.hpp"
#include "rankops/core/isa.hpp"

namespace rankops::detail {

inline constexpr Index cache_line = 64;

// Threads. Costs are rough counts of processor cycles.

/// A loop gets one worker for each this much work, about 15 µs. Less would not pay for waking it.
inline constexpr double cycles_per_worker = 40'000;

/// From this much work on, about 3 µs, a second worker pays if it is awake already.
inline constexpr double least_shared_cycles = 20'000;

/// A thread of the pool polls this often, for some microseconds, before it starts to yield its
/// core. A yield can take a microsecond, which it would add to a brief call.
inline constexpr int polls_without_yielding = 256;

/// After this many short calls in quick succession a helper is woken, since it will stay awake.
inline constexpr int offers_that_pay = 16;

/// Small products share a task of about this cost. Smaller tasks balance the threads better, but
/// each has to be set up, which is also why a worker gets no more than `most_tasks_per_worker`.
inline constexpr double cycles_per_task = 20'000;
inline constexpr Index most_tasks_per_worker = 16;

// Moving data.

/// An output of this size would push itself out of the last cache, so it is written past it.
inline constexpr Index least_streamed_bytes = Index{8} << 20U;

/// A transposing copy works in squares of this side. Larger ones leave the first cache.
inline constexpr Index transposed_side = 16;

/// How many bytes ahead a kernel prefetches narrow rows that follow each other.
inline constexpr Index stream_ahead = 2048;

/// Long exchanges between ranks go in pieces of this size. Larger ones need fewer messages, but
/// more scratch, which then leaves the cache.
inline constexpr Index exchange_bytes = Index{512} << 10U;

/// Ranks that share memory sum, and join columns, in blocks of these sizes. A block is then still
/// in the first cache when it is copied to the other ranks, or gets the next rank's columns.
inline constexpr Index reduced_block_bytes = 8192;
inline constexpr Index joined_band_bytes = 16'384;

// Tables.

/// How many ids are read at a time where they are needed only once, and how many rows' addresses
/// are worked out at a time. Larger blocks need fewer calls, and more of the stack and the cache.
inline constexpr Index index_block = 1024;
inline constexpr Index located_rows = 256;

/// A loop over many keys prefetches the record or the bucket of the key this far ahead. That was
/// twice as fast as no prefetching.
inline constexpr Index keys_ahead = 32;

/// The search of a server's table takes this many keys through each stage. On Zipf keys, such
/// bursts were 1.3 times as fast as one key for each stage in turn. They lose on a trainer's
/// distinct keys.
inline constexpr Index burst_keys = 32;

/// The radix sort takes at most this many bits in a pass, so its cursors fit the first cache.
inline constexpr Index most_digit_bits = 11;

/// The sort reads this many cursors before it stores to any, since a read would wait for the
/// stores before it. Four were up to 1.3 times as fast as one, and more spill from the registers.
inline constexpr int sorted_together = 4;

/// How many rows ahead a random row is prefetched. Fewer arrive late, and more evict each other.
inline constexpr Index rows_ahead = 64;

/// Random rows of a large table wait for page walks, and the processor only overlaps the walks of
/// instructions that it holds at once. So loops are unrolled for rows of up to this many cache
/// lines, which makes them up to three times as fast. The hardware prefetches longer rows itself.
inline constexpr int most_unrolled_lines = 8;

/// An update prefetches the pages of wide rows in bursts of this many, one burst ahead, so that
/// their page walks overlap. That gains a tenth on rows of a cache line or more, at 16 as at 64.
inline constexpr Index burst_rows = 16;
inline constexpr Index trained_rows_ahead = 2 * burst_rows;

/// How many vectors of a sum of rows are kept in registers. Wider rows take several passes.
inline constexpr int most_summed_vectors = 8;

/// Those passes go over this many ids at a time, whose pages are then still mapped. The first pass
/// over a quantised row fetches nearly all of it, so a long second pass would leave memory idle.
inline constexpr Index ids_in_a_pass = 128;
inline constexpr Index quantized_ids_in_a_pass = 16;

/// Fewer elements than this are quicker one by one than as part of a vector.
inline constexpr Index fewest_masked = 4;

// The log loss: the order of sums.

/// A task sums the losses of this many examples. Fewer share a small batch among more threads, but
/// each task adds up its lanes.
inline constexpr Index losses_in_a_task = 2048;

// Matrix products, C = A · B: the order of sums.

/// A packed block of B is at most this deep and wide: 256 KiB, half of a small second cache.
/// Smaller blocks would add to C more often.
inline constexpr Index gemm_depth = 256;
template <class T>
inline constexpr Index gemm_width = 1024 / bytes_of<T>;

/// Dot products take this many terms at a time, so that four columns of B fit the first cache.
inline constexpr Index dot_depth = 1024;

/// Dot products spare a B with adjacent columns its transposition, but add up lanes for each row
/// of A. They need `least_dot_words`, and `dot_words_per_row` more for each row.
inline constexpr Index least_dot_words = 16;
inline constexpr Index dot_words_per_row = 8;

/// A forward pass makes that choice as if it had this many rows, since no bit may depend on the
/// batch.
inline constexpr Index nominal_rows = 6;

/// How much of the first cache a kernel's operands may fill, if it reads them several times.
template <class T>
inline constexpr Index first_cache_room = 16 * 1024 / bytes_of<T>;

/// A weight gradient takes at least this many terms at a time, even if they leave the first cache.
/// With fewer, adding to C would cost more than the misses.
inline constexpr Index least_outer_depth = 64;

/// Long sums are split until they make this many tasks, but into no pieces shorter than this, at
/// which adding up the pieces costs about 2%.
inline constexpr Index split_sum_tasks = 32;
inline constexpr Index shortest_split_sum = 2 * gemm_depth;

// Matrix products: the choice among kernels that give the same bits.

/// Rows of A that stay in cache together. It is a multiple of every full tile's height.
inline constexpr Index band_rows = 48;

/// A worker gets another task, which balances the threads, for each so many rows. Each task packs
/// its weights again, which takes about as long as 6 rows.
inline constexpr Index least_task_rows = 384;

/// Threads cut the columns of weights at multiples of this, so that they share no cache line.
inline constexpr Index strip_step = 32;

/// Up to this many rows, streaming a large B past them is quicker than packing it. That needs rows
/// of B with enough vectors to pay for setting up each pass, and for one row of A, enough terms.
inline constexpr Index most_few_rows = 16;
inline constexpr Index least_streamed_vectors = 10;
inline constexpr Index least_vectors_for_one_row = 6;
inline constexpr Index least_terms_for_one_row = 24;

/// A B that fits the first cache is read where it lies for up to this many rows of A. With more,
/// an aligned copy pays.
inline constexpr Index most_rows_in_place = 96;

/// That is a B of up to this size. With 16 KiB, the copies took 6% of a backward pass of width 70.
template <class T>
inline constexpr Index in_place_room = 24 * 1024 / bytes_of<T>;

/// A block of packed weights has at most this many bytes, unless a single panel has more. Twice
/// as many left too little of a Zen 3's second cache for the rows, and took 6% longer.
inline constexpr Index packed_block_bytes = Index{128} << 10U;

/// Rows pass packed weights in bands of up to this many bytes and so many times `band_rows`. A band
/// shares the second cache with a block of weights, and each band reads all weights again.
inline constexpr Index packed_band_bytes = Index{512} << 10U;
inline constexpr Index most_packed_bands = 4;

/// An activation takes this many vectors at once. More would leave no registers for its constants.
inline constexpr int activated_together = 3;

/// A tile of 8-bit codes on AVX2 staggers the instructions of this many words. On a Zen 3,
/// one word at a time reached 166% of the FMA peak, two 173% and four 176%.
inline constexpr int staggered_words = 4;

/// How many terms ahead the tile prefetches B, on the processors that need it.
inline constexpr Index terms_ahead = 8;

/// From this many bytes of operands on, a call prefetches C and the terms of its next step. That
/// gains up to a tenth, but costs about 3% where they are in the second cache already.
inline constexpr double least_cold_bytes = 1 << 20;

/// A tile with fewer terms is over before its part of C would arrive.
inline constexpr Index least_depth_to_prefetch = 48;

/// Before each tile, at most this many pairs of cache lines are prefetched for that next step. More
/// would hold up the tile's own loads.
inline constexpr Index most_pieces_ahead = 16;

/// Slots of a backward pass share a task and its set-up while their tensors take this many bytes.
/// With more, the second product would no longer find grad_output in the second cache.
inline constexpr Index shared_task_bytes = Index{256} << 10U;

/// For the same reason a backward pass takes `gemm_depth` rows at a time. With more weights than
/// this, transposing them costs more than reading grad_output again, so it takes a longer band.
inline constexpr Index most_light_weights = 16'384;
inline constexpr Index long_band_rows = 4 * gemm_depth;

/// A task keeps at most this many sums before it rounds them, so that they stay in the second
/// cache.
template <class T>
inline constexpr Index most_staged_sums = 5 * band_rows * gemm_width<T>;

/// A task of rank_attention takes rows of this many bytes, which stay in the second cache, or more
/// if it would otherwise have too few pairs to pay for fetching and packing a block of weights.
inline constexpr Index pair_band_bytes = Index{256} << 10U;
inline constexpr Index pairs_for_reuse = 192;

// What depends on the width of a vector.
inline namespace RANKOPS_ISA {

/// With a vector as wide as a cache line, a row passes in so few instructions that the next ones
/// have to be prefetched much further ahead.
#if defined(__AVX512F__)
inline constexpr bool rows_pass_quickly = true;
#else
inline constexpr bool rows_pass_quickly = false;
#endif

/// Rows of up to this many cache lines are prefetched into the first cache. Longer ones are much
/// quicker if they stop at the second, which can wait for more lines at once.
inline constexpr int most_near_lines = rows_pass_quickly ? 2 : 4;

/// `rows_ahead` for bags of rows of this many lines. Rows that go to the first cache must leave
/// room in it: on a Zen 3, about 60 rows of one line and 24 of four were best. A Zen 5 gains up to
/// a third from 96.
constexpr Index pooled_rows_ahead(int lines) {
  if (rows_pass_quickly) return 96;
  return lines > most_near_lines ? rows_ahead : 120 / (lines + 1);
}

/// The same for adding to rows, where the gradients need room in the first cache too.
constexpr Index scattered_rows_ahead(int lines) {
  return rows_pass_quickly || lines > most_near_lines ? rows_ahead : 96 / (lines + 2);
}

/// `most_rows_in_place` for a B that does not fit the first cache.
inline constexpr Index most_rows_past_large_b = rows_pass_quickly ? 16 : 12;

/// Products of up to this many rows share one set-up. Taller ones lose more by going through the
/// tile one panel at a time.
inline constexpr Index most_rows_in_series = rows_pass_quickly ? 16 : 8;

}  // namespace
}  // namespace rankops::detail
