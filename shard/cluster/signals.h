/* SIGTERM, SIGINT and SIGUSR1 ask for a checkpoint and a stop. A second SIGINT quits at once. */
#pragma once

enum { EXIT_INTERRUPTED = 75 };

void signals_catch(void);
/* The last such signal, or 0. */
int signals_received(void);
const char *signals_name(int number);
