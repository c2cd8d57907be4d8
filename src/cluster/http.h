/*
 * http.h
 *	  HTTP requests through libcurl that wait as a backend should.
 */
#ifndef TIPPY_HTTP_H
#define TIPPY_HTTP_H

/* Send this with all later requests, or nothing if it is NULL.  It closes the stream. */
extern void tippy_http_authorize(const char *token);

/* Post a body.  Returns the answer, whatever its status, or NULL and the reason; both palloc'd. */
extern char *tippy_http_post(const char *url, const char *body, long timeout_ms, char **failure);

/*
 * The process's one stream: a request whose answer never ends.  Opening it closes
 * the previous one.  "take" returns the whole lines that have arrived, or NULL.
 */
extern void tippy_http_stream_open(const char *url, const char *body);
extern void tippy_http_stream_close(void);
extern bool tippy_http_stream_is_open(void);
extern char *tippy_http_stream_take(void);

/* Wait for the latch, which this resets, for traffic or for the timeout.  Serves interrupts. */
extern void tippy_http_wait(long timeout_ms);

#endif /* TIPPY_HTTP_H */
