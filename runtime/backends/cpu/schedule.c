#include "schedule.h"

#include <stdlib.h>

enum {
  // Reading a weight from memory takes about as long as using it for this many rows.
  MIN_ROWS = 32,
  // Work is counted in multiplications. A call is cut into FEW_TASKS if each then has SHORT_TASK of it, and into up to
  // MANY_TASKS if each has LONG_TASK.
  FEW_TASKS = 16,
  SHORT_TASK = 1 << 22,
  MANY_TASKS = 128,
  LONG_TASK = 1 << 28,
};

static int64_t rows_of(const moe_experts_args *args, int64_t expert) {
  return args->routes.offsets[expert + 1] - args->routes.offsets[expert];
}

static int64_t work_of(const moe_experts_args *args, int64_t rows) {
  return rows ? max64(rows, MIN_ROWS) * (args->projections + 1) * args->d_model * args->d_ff : 0;
}

static int64_t work_per_task(const moe_experts_args *args) {
  int64_t total = 0;
  for (int64_t expert = 0; expert < args->routes.experts; expert++) total += work_of(args, rows_of(args, expert));
  return max64(SHORT_TASK, total / clamp64(total / LONG_TASK, FEW_TASKS, MANY_TASKS));
}

// Each further share of a tall task takes spare rows, which are held to about the size of its pre-activations.
static int64_t units_per_task(const moe_experts_args *args, int64_t rows, int64_t task_work) {
  int64_t shares = work_of(args, rows) / task_work;
  if (rows > MIN_ROWS) shares = min64(shares, 2 * args->d_ff / args->d_model);
  return round_up(ceil_div(args->d_ff, max64(shares, 1)), CPU_UNIT_STEP);
}

// Lists the tasks for some rows, or only counts them while the schedule has no arrays.
static void cut_units(cpu_schedule *schedule, const moe_experts_args *args, cpu_expert_task task, int64_t task_work) {
  int64_t step = units_per_task(args, task.rows, task_work);
  for (task.result_row = task.first_row; task.first_unit < args->d_ff; task.first_unit += step) {
    task.units = min64(step, args->d_ff - task.first_unit);
    bool is_last = task.first_unit + step >= args->d_ff;
    if (schedule->tasks) {
      schedule->tasks[schedule->task_count] = task;
      for (int64_t r = 0; r < task.rows; r++)
        schedule->next_share[task.result_row + r] = is_last ? -1 : schedule->result_rows + r;
    }
    schedule->task_count++;
    task.result_row = schedule->result_rows;
    if (!is_last) schedule->result_rows += task.rows;
  }
}

static void cut_rows(cpu_schedule *schedule, const moe_experts_args *args, int64_t max_rows) {
  int64_t task_work = work_per_task(args), copies = 0;
  schedule->task_count = 0;
  schedule->result_rows = args->routes.max_rows;
  for (int64_t expert = 0; expert < args->routes.experts; expert++) {
    int64_t rows = rows_of(args, expert), step = rows ? even_piece(rows, max_rows, 1) : 0;
    for (int64_t done = 0; done < rows; done += step) {
      cpu_expert_task task = {.expert = expert, .first_row = args->routes.offsets[expert] + done};
      task.rows = min64(step, rows - done);
      task.spare_copy = done ? copies++ : -1;
      cut_units(schedule, args, task, task_work);
    }
    schedule->spare_copies[expert + 1] = copies;
  }
}

static int longest_first(const void *left, const void *right) {
  const cpu_expert_task *a = left, *b = right;
  int64_t difference = b->rows * b->units - a->rows * a->units;
  if (!difference) difference = a->result_row - b->result_row;
  return (difference > 0) - (difference < 0);
}

bool cpu_schedule_experts(cpu_schedule *schedule, moe_stream *stream, const moe_experts_args *args, int64_t max_rows) {
  *schedule = (cpu_schedule){.tile_rows = min64(CPU_TILE_ROWS, args->routes.max_rows)};
  schedule->spare_copies = cpu_scratch(stream, args->routes.experts + 1, sizeof(int64_t));
  if (!schedule->spare_copies) return false;
  schedule->spare_copies[0] = 0;
  cut_rows(schedule, args, max_rows);
  schedule->tasks = cpu_scratch(stream, schedule->task_count, sizeof(cpu_expert_task));
  schedule->next_share = cpu_scratch(stream, schedule->result_rows, sizeof(int64_t));
  if (!schedule->tasks || !schedule->next_share) return false;
  cut_rows(schedule, args, max_rows);
  qsort(schedule->tasks, (size_t)schedule->task_count, sizeof(cpu_expert_task), longest_first);
  return true;
}

// ---- Running

typedef struct {
  cpu_expert_tasks tasks;
  int64_t *numbers;  // Of the tasks of the present run of experts.
} task_subset;

static void run_listed(void *context, int64_t place, int64_t end, int thread) {
  const task_subset *subset = context;
  subset->tasks.run(subset->tasks.context, subset->numbers[place], subset->numbers[place] + 1, thread);
}

bool cpu_run_by_expert(moe_stream *stream, const moe_projection *maps, int count, cpu_expert_tasks tasks) {
  if (count == 0 || !maps->cache_entry) {
    cpu_parallel_in_order(tasks.count, tasks.run, tasks.context);
    return true;
  }
  task_subset subset = {tasks, cpu_scratch(stream, tasks.count, sizeof(int64_t))};
  for (moe_expert_run run = {0}; subset.numbers && stream->next_experts(stream, maps, count, &run);) {
    if (run.first == run.end) return true;
    int64_t listed = 0;
    for (int64_t number = 0; number < tasks.count; number++) {
      int64_t expert = tasks.expert_of(tasks.list, number);
      if (expert >= run.first && expert < run.end) subset.numbers[listed++] = number;
    }
    cpu_parallel_in_order(listed, run_listed, &subset);
  }
  return false;
}

static int64_t expert_of_task(const void *list, int64_t number) {
  return ((const cpu_expert_task *)list)[number].expert;
}

cpu_expert_tasks cpu_tasks_of(const cpu_schedule *schedule, cpu_task *run, void *context) {
  return (cpu_expert_tasks){schedule->task_count, run, context, expert_of_task, schedule->tasks};
}

bool cpu_run_schedule(const cpu_schedule *schedule, moe_stream *stream, const moe_experts_args *args, cpu_task *run,
                      void *context) {
  moe_projection maps[MOE_MAX_PROJECTIONS + 1] = {args->down};
  for (int f = 0; f < args->projections; f++) maps[1 + f] = args->up[f];
  return cpu_run_by_expert(stream, maps, 1 + args->projections, cpu_tasks_of(schedule, run, context));
}
