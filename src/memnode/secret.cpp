/*
 * secret.cpp
 *	  The shared secret, and how each side proves that it knows it.
 */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include "memnode/secret.h"

namespace tippy::memnode
{

constexpr size_t least_secret = 16;
constexpr size_t most_secret = 1024;

static std::string
read_secret_file(const std::string &path)
{
	Descriptor file(path, O_RDONLY | O_NONBLOCK);
	std::string text(most_secret + 1, '\0');
	ssize_t size = read(file.fd, text.data(), text.size());
	struct stat status;

	if (size < 0 || fstat(file.fd, &status) != 0)
		throw system_failure("read file", path, errno);
	if ((status.st_mode & S_IRWXO) != 0)
		throw Failure(TIPPY_FAULT_IO, "the secret in file \"" + path + "\" is open to all users: chmod o= it");
	text.resize(size);
	return text;
}

std::string
read_secret(const std::string &path)
{
	const char *blanks = " \t\r\n";
	std::string text;

	if (path.empty())
		return text;
	try
	{
		text = read_secret_file(path);
	}
	catch (const Failure &failure)
	{
		throw Failure(TIPPY_FAULT_REFUSED, failure.what());
	}
	if (text.size() <= most_secret)
		text.erase(text.find_last_not_of(blanks) + 1).erase(0, text.find_first_not_of(blanks));
	if (text.size() < least_secret || text.size() > most_secret)
		throw Failure(TIPPY_FAULT_REFUSED, "the secret in file \"" + path + "\" must have " +
											   std::to_string(least_secret) + " to " + std::to_string(most_secret) +
											   " bytes");
	return text;
}

uint64_t
random_number()
{
	uint64_t number = 0;

	if (getentropy(&number, sizeof(number)) != 0)
		throw Failure(TIPPY_FAULT_IO, "could not get random bytes");
	return number;
}

std::string
random_token()
{
	char text[token_length + 1];

	(void) snprintf(text, sizeof(text), "%016llx%016llx", static_cast<unsigned long long>(random_number()),
					static_cast<unsigned long long>(random_number()));
	return text;
}

std::string
prove(const std::string &secret, Side side, const Challenge &challenge, const Hello &hello)
{
	std::string text =
		static_cast<char>(side) + hello.store + (hello.create ? '1' : '0') + hello.nonce + challenge.nonce;
	unsigned char digest[EVP_MAX_MD_SIZE];
	unsigned int size = 0;

	if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
			 reinterpret_cast<const unsigned char *>(text.data()), text.size(), digest, &size) == nullptr)
		throw Failure(TIPPY_FAULT_IO, "could not compute an HMAC");
	return {digest, digest + size};
}

bool
is_same(std::string_view left, std::string_view right)
{
	return left.size() == right.size() && CRYPTO_memcmp(left.data(), right.data(), left.size()) == 0;
}

} // namespace tippy::memnode
