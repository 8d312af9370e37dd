// What the files of the MPI transport share. All of it is used under the lock in transport.c.
#pragma once
#include <mpi.h>

#include "moe/transport.h"

enum { CONTROL_TAG = 1, DATA_TAG = 2 };

// What is known of another rank of a communicator.
typedef struct {
  int world_rank;
  uint32_t epoch;  // It has abandoned all before this one.
  bool ended;
  char cause[MOE_CALL_TEXT];  // Of the last that it abandoned.
} peer;

struct moe_host_comm {
  MPI_Comm handle;
  int rank, size;
  moe_host_comm *next;
  peer peers[];
};

struct moe_request {
  moe_host_comm *comm;
  moe_call_descriptor descriptor;  // Its balance and wants_grad take in those heard.
  uint64_t control_number;         // The number of the one that carries the descriptor.
  const moe_transfer *transfer;
  moe_progress progress;
  char cause[3 * MOE_CALL_TEXT];
  MPI_Request *parts;
  int part_count;
  moe_request *next;
  bool heard[];
};

// ---- Agreeing (agreement.c)

typedef enum { CALLS, ABANDONS, ENDS } control_kind;

// To every other rank of the communicator. Returns the control message's number, or 0 on failure.
uint64_t send_control(moe_host_comm *comm, control_kind kind, uint32_t epoch, const moe_call_descriptor *descriptor);
bool all_control_sent(void);
bool is_control_pending(uint64_t number);  // As of the last all_control_sent.

// Reads what has arrived for the oldest request of a communicator that still awaits ranks. Returns whether all agree.
bool hear_ranks(moe_request *request);
bool all_have_ended(moe_host_comm *comm);

void refuse(moe_request *request, const char *format, ...) __attribute__((format(printf, 2, 3)));

// ---- Moving (data.c)

void start_moving(moe_request *request);
void keep_moving(moe_request *request);
const char *error_text(int code);

// ---- Ending a job (watchdog.c)

// Comes just before this rank ends the job with a failure.
void start_watchdog(void);
