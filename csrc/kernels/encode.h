static bool search(const apr_run *run) { (void)run; return false; }
