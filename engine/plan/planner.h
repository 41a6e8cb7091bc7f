/* Chooses what a job leaves to `auto`: of the candidates that fit, the best by ranking.h.
 *
 * It is a best-first search. A candidate waits in a queue under floors for its time and its memory,
 * and only at the front is it timed, and then laid out against a counting arena. So the answer is
 * that of trying them all. It depends on nothing but the request.
 */
#pragma once

#include "engine/plan/plan.h"

/* Each of these takes a request whose configuration passes valid_meshes_check(). */

/* Fills up to `wanted` plans that fit, the best first, and gives their count. Each is the best on
 * its mesh, where meshes that differ only in their chunks count as one. */
int planner_rank(const PlanRequest *request, int wanted, Plan *plans);
/* Where none fits: the plan that misses by least. */
void planner_nearest_miss(const PlanRequest *request, Plan *plan);
/* The best plan, or else that one. */
void planner_choose(const PlanRequest *request, Plan *plan);
