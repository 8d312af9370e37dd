// How the experts' work is cut into tasks. The cuts depend on the shapes and the plan, never on the thread count.
#pragma once
#include "cpu.h"

enum {
  CPU_TILE_ROWS = 320,  // The most rows that go through an expert together.
  CPU_UNIT_STEP = 64,   // Hidden units are cut at multiples of this.
};

// Some of an expert's rows, through some of its hidden units. A task shares no output with another:
// - Cutting the units leaves several shares of each row's result. The first is result row `first_row`; the others
//   are spare rows, chained to it by `next_share`.
// - Cutting the rows leaves several shares of the expert's weight gradients. The first goes to the gradients
//   themselves, and the others to spare copies.
typedef struct {
  int64_t expert;
  int64_t first_row, rows;
  int64_t first_unit, units;
  int64_t result_row;
  int64_t spare_copy;  // Or -1.
} cpu_expert_task;

typedef struct {
  cpu_expert_task *tasks;  // The longest first.
  int64_t task_count;
  int64_t tile_rows;      // The most in any tile.
  int64_t result_rows;    // Spare ones included.
  int64_t *next_share;    // [result_rows]: -1 ends a chain.
  int64_t *spare_copies;  // [experts + 1]: expert e has copies spare_copies[e] to spare_copies[e + 1] - 1.
} cpu_schedule;

// No task gets more than `max_rows`. False when memory has run out.
bool cpu_schedule_experts(cpu_schedule *schedule, moe_stream *stream, const moe_experts_args *args, int64_t max_rows);

// Tasks that each read the weights of one expert.
typedef struct {
  int64_t count;
  cpu_task *run;
  void *context;
  int64_t (*expert_of)(const void *list, int64_t number);
  const void *list;
} cpu_expert_tasks;

// Runs them in order. If the projections are cached, it runs those of one run of experts after another. False when the
// runtime could not bring those in.
bool cpu_run_by_expert(moe_stream *stream, const moe_projection *maps, int count, cpu_expert_tasks tasks);

cpu_expert_tasks cpu_tasks_of(const cpu_schedule *schedule, cpu_task *run, void *context);

// Runs the tasks of a schedule, which read all the projections.
bool cpu_run_schedule(const cpu_schedule *schedule, moe_stream *stream, const moe_experts_args *args, cpu_task *run,
                      void *context);
