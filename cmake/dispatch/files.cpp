// The code of checkpoints and feeds, for targets that link both rankops::checkpoint and
// rankops::dispatch. Its entry points stay inline, so a program may hold several copies of it.
#define RANKOPS_COMPILED_ONCE [[gnu::used]] inline

#include "rankops/checkpoint/detail/list_entries.hpp"
#include "rankops/checkpoint/detail/load.hpp"
#include "rankops/checkpoint/detail/save.hpp"
#include "rankops/feed/detail/publication.hpp"
#include "rankops/feed/detail/subscription.hpp"
