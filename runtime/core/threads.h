#pragma once

// How many threads the CPU back end uses: MOE_THREADS, or else this process's share of the cores.
int moe_cpu_threads(void);
