// The cards: how much memory each has, and who uses it. All processes share them through a file.
//
// A "device" is an index as torch sees it, after CUDA_VISIBLE_DEVICES. A "card" is an index as NVML sees it.
#pragma once
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "state.h"

namespace {

constexpr int MAX_PROCESSES = 64;
constexpr pid_t NEIGHBOUR_PID = 4242424;  // This is above any real one.

struct Card {
  int64_t total;
  int64_t held_by_neighbour;
  int64_t used[MAX_PROCESSES];  // Each process has a slot.
};

struct Slot {
  pid_t owner;  // A forked child sees its parent here, and takes a slot of its own.
  int index;
};

struct Usage {
  pid_t pid;
  int64_t bytes;
};

constexpr size_t CARDS_BYTES = sizeof(Card) * MAX_DEVICES;
int cards_file = -1;
Card* cards = nullptr;
Slot own_slots[MAX_DEVICES];

int installed_cards() { return atoi(getenv("EMULATED_CUDA_DEVICES")); }

// As in CUDA, the list ends before the first entry that is not a card.
std::vector<int> visible_cards() {
  std::vector<int> visible;
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  if (!listed) {
    for (int card = 0; card < installed_cards(); ++card)
      visible.push_back(card);
    return visible;
  }
  int card, length;
  while (sscanf(listed, "%d%n", &card, &length) == 1 && card >= 0 && card < installed_cards()) {
    visible.push_back(card);
    listed += length;
    if (*listed == ',') ++listed;
  }
  return visible;
}

int card_of(int device) { return visible_cards().at(device); }

void open_cards() {
  cards_file = open(getenv("EMULATED_CUDA_CARDS"), O_RDWR | O_CLOEXEC);
  if (cards_file < 0) crash("cannot open the cards' file. Has the process that made it ended?");
  cards = static_cast<Card*>(mmap(nullptr, CARDS_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, cards_file, 0));
}

// The next use of a card opens the file that the environment names by then.
void close_cards() {
  std::lock_guard lock(memory_mutex);
  if (!cards) return;
  munmap(cards, CARDS_BYTES);
  close(cards_file);
  cards = nullptr;
  std::fill_n(own_slots, MAX_DEVICES, Slot{});
}

Card& card_at(int card) {
  std::lock_guard lock(memory_mutex);
  if (!cards) open_cards();
  if (!cards[card].total) cards[card].total = atoll(getenv("EMULATED_CUDA_TOTAL"));
  return cards[card];
}

// A process owns a slot by locking one byte of the file, so the slot is free again once the process dies.
flock lock_for(int card, int slot) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = card * MAX_PROCESSES + slot, .l_len = 1};
}

bool has_slot(int card) { return own_slots[card].owner == getpid(); }

void take_slot(int card) {
  Card& shared = card_at(card);
  for (int slot = 0; slot < MAX_PROCESSES; ++slot) {
    flock lock = lock_for(card, slot);
    if (fcntl(cards_file, F_SETLK, &lock) != 0) continue;
    own_slots[card] = {getpid(), slot};
    shared.used[slot] = 0;
    return;
  }
  crash("too many processes use one card");
}

int64_t& own_bytes(int card) {
  if (!has_slot(card)) take_slot(card);
  return card_at(card).used[own_slots[card].index];
}

std::vector<Usage> users_of(int card) {
  const Card& shared = card_at(card);
  std::vector<Usage> users;
  if (shared.held_by_neighbour) users.push_back({NEIGHBOUR_PID, shared.held_by_neighbour});
  // F_GETLK reports only the locks of other processes.
  if (has_slot(card)) users.push_back({getpid(), own_bytes(card)});
  for (int slot = 0; slot < MAX_PROCESSES; ++slot) {
    flock lock = lock_for(card, slot);
    const bool taken = fcntl(cards_file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    if (taken) users.push_back({lock.l_pid, shared.used[slot]});
  }
  return users;
}

int64_t free_bytes(int card) {
  int64_t left = card_at(card).total;
  for (const Usage& user : users_of(card))
    left -= user.bytes;
  return std::max<int64_t>(left, 0);
}

}  // namespace
