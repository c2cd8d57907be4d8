/*
 * shelf.h
 *	  This node's durable copy of each sequence's blocks, and how far it has issued.
 */
#ifndef TIPPY_SHELF_H
#define TIPPY_SHELF_H

#include "access/genam.h"
#include "storage/buf.h"

#include "keys/blocks.h"

extern void tippy_shelf_init(void);

/* NULL if there is no copy yet.  Cheap.  The result lasts until the next call for that token. */
extern const TippyBlocks *tippy_shelf_get(TippyToken token);

/* Have the leaser look at its reserves, and if "urgent" read etcd first. */
extern void tippy_shelf_ask(bool urgent);

/* Wait, with a deadline, until every backend here sees at least this version; for 0, until there is a copy. */
extern const TippyBlocks *tippy_shelf_await(TippyToken token, int64 version);

/* Change the blocks in etcd, and wait until that has come here. */
extern const TippyBlocks *tippy_shelf_change(TippyToken token, TippyBlocksEdit edit, void *arg);

/*
 * The mark is above every ordinal that this node has issued in the epoch.
 * Raising it takes the lock, is no part of the transaction, and is durable.
 */
extern void tippy_shelf_lock(TippyToken token);
extern void tippy_shelf_unlock(TippyToken token);
extern int64 tippy_shelf_mark(const TippyBlocks *blocks);
extern void tippy_shelf_raise_mark(const TippyBlocks *blocks, int64 mark);

/* For the leaser.  Each write needs a transaction of its own, and then "announce". */
extern void tippy_shelf_attend(void);
extern bool tippy_shelf_take_request(bool urgent);
extern List *tippy_shelf_tokens(void); /* of TippyToken * */
extern void tippy_shelf_put(const TippyBlocks *blocks);
extern void tippy_shelf_remove(TippyToken token);
extern void tippy_shelf_announce(void);

/* Overwrite the first bytes of a tuple's data in its page, with WAL; returns the record's end. */
extern XLogRecPtr tippy_overwrite(Relation rel, ItemPointer tid, const void *data, Size size);

#endif /* TIPPY_SHELF_H */
