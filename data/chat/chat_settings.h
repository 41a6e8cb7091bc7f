/* What the user chooses about chats. */
#pragma once

#include "base/path.h"

/* In the order of --train-on's choices. */
typedef enum { TRAIN_ON_ASSISTANT, TRAIN_ON_LAST, TRAIN_ON_ALL } TrainOn;

/* Months and days count from 1. */
typedef struct {
    int year, month, day;
} ChatDate;

/* The texts are the caller's. */
typedef struct {
    /* chatml, llama3, the name of one of the tokenizer's templates, or a file; NULL for auto. */
    const char *template_name;
    Names variables; /* each KEY=VALUE */
    TrainOn train_on;
    ChatDate date; /* strftime_now() gives the midnight at which it began */
} ChatSettings;

/* In local time. */
ChatDate chat_date_today(void);
