/*
 * pieces.h
 *	  What both sides need to send a point and its files.  All of it throws.
 */
#ifndef TIPPY_MEMNODE_PIECES_H
#define TIPPY_MEMNODE_PIECES_H

#include "memnode/wire.h"
#include "store/point.h"

namespace tippy::memnode
{

Listing to_listing(const Point &point);

/* Make the files of a listing durable, check them, and write it as a point. */
void write_listing(const Points &points, const Listing &listing, bool in_backup);

/* Exactly these bytes of a file. */
void read_piece(const std::string &path, uint64_t offset, size_t size, char *to);
void append_piece(const std::string &path, std::string_view bytes);

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_PIECES_H */
