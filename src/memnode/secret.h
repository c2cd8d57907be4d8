/*
 * secret.h
 *	  The shared secret, and how each side proves that it knows it.
 */
#ifndef TIPPY_MEMNODE_SECRET_H
#define TIPPY_MEMNODE_SECRET_H

#include "memnode/wire.h"

namespace tippy::memnode
{

/* The text of a file, less the white space around it.  Without a path, there is no secret, which is the empty one. */
std::string read_secret(const std::string &path);

std::string random_token();
uint64_t random_number();

enum class Side : char
{
	server = 's',
	node = 'n'
};

/* HMAC-SHA-256 of the side, both nonces and what the Hello asks for.  The secret itself never travels. */
std::string prove(const std::string &secret, Side side, const Challenge &challenge, const Hello &hello);

/* In a time that says nothing of where they differ. */
bool is_same(std::string_view left, std::string_view right);

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_SECRET_H */
