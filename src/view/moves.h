/*
 * moves.h
 *	  Keep a view from showing half of a batch of moved rows.
 *
 * The giver and the taker of a batch both record it, in the transaction that moves
 * it, and their feeds report the last that they have for each pair of nodes.  So
 * a reader has heard both halves of every batch when the reports agree.
 */
#ifndef TIPPY_VIEW_MOVES_H
#define TIPPY_VIEW_MOVES_H

#include "move/move.h"
#include "view/follow.h"
#include "view/state.h"

extern void tippy_moves_note(const TippyMoveBatch *batch);

/* Append this node's report, which is an array of TippyMoveBatch. */
extern void tippy_moves_report(TippyBook *state, StringInfo out);

/* Does one of these reports, by node, have a batch that its partner's lacks, although that can be reached? */
extern bool tippy_moves_are_halved(const StringInfoData *reports, const TippyViewRound *round);

#endif /* TIPPY_VIEW_MOVES_H */
