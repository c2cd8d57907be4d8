/*
 * pulse.h
 *	  The worker that keeps readers' knowledge of the other nodes current.
 */
#ifndef TIPPY_PULSE_H
#define TIPPY_PULSE_H

extern void tippy_pulse_init(void);

#endif /* TIPPY_PULSE_H */
