#include "base/remote.h"

const RemoteStore *remote_store;
