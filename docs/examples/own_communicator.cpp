// A communicator of your own needs three members. This one joins threads through a mailbox.
#include <algorithm>
#include <barrier>
#include <iostream>
#include <rankops/comm/self_test.hpp>
#include <rankops/rankops.hpp>
#include <thread>
#include <vector>

struct Mailbox {
  explicit Mailbox(int size) : letters(static_cast<std::size_t>(size)), everyone(size) {}

  std::vector<std::vector<char>> letters;
  std::barrier<> everyone;
};

class MailboxComm {
 public:
  MailboxComm(Mailbox& mailbox, int rank) : mailbox_(mailbox), rank_(rank) {}

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(mailbox_.letters.size()); }

  void all_gather(rankops::Cpu& /*cpu*/, const void* send, void* receive,
                  std::span<const rankops::Index> bytes) {
    const auto own = static_cast<std::size_t>(rank_);
    const auto* text = static_cast<const char*>(send);
    mailbox_.letters[own].assign(text, text + bytes[own]);
    mailbox_.everyone.arrive_and_wait();
    auto* next = static_cast<char*>(receive);
    for (const std::vector<char>& letter : mailbox_.letters) {
      next = std::ranges::copy(letter, next).out;
    }
    mailbox_.everyone.arrive_and_wait();  // nobody posts again until all have read
  }

 private:
  Mailbox& mailbox_;
  int rank_;
};

int main() {
  Mailbox mailbox(3);
  float sums[3] = {1, 2, 3};
  {
    std::vector<std::jthread> threads;
    for (const int rank : {0, 1, 2}) {
      threads.emplace_back([&, rank] {
        rankops::Cpu cpu;
        MailboxComm comm(mailbox, rank);
        rankops::test_communicator(cpu, comm);
        const rankops::View<float> own(&sums[rank], {1});
        rankops::all_reduce_sum(cpu, comm, {.input = own, .output = own});
      });
    }
  }
  std::cout << "sums: " << sums[0] << ' ' << sums[1] << ' ' << sums[2] << '\n';
}
