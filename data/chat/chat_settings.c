#include "data/chat/chat_settings.h"

#include <time.h>

ChatDate chat_date_today(void) {
    struct tm today = {0};
    localtime_r(&(time_t){time(NULL)}, &today);
    return (ChatDate){today.tm_year + 1900, today.tm_mon + 1, today.tm_mday};
}
