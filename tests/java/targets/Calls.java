import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.util.function.LongConsumer;

/**
 * Takes lines such as `work 2 1000`: a method, threads, and calls on each. Answers with the nanoseconds for
 * each call.
 */
public final class Calls {
    private static final Account[] ACCOUNTS = new Account[1000];
    private static volatile long total;

    static final class Account { private final long balance = 5; }

    private Calls() {}

    static long work(long round, long size) { return round ^ size; }

    static long other(long round, long size) { return round ^ size; }

    static long mail(long round, String size) { return round + size.length(); }

    static long pay(long round, Account size) { return round + size.balance; }

    static long repeat(String method, long calls) {
        long sum = 0;
        switch (method) {
        case "work":
            for (long round = 0; round < calls; round++) {
                sum += work(round, 64);
            }
            return sum;
        case "mail":
            for (long round = 0; round < calls; round++) {
                sum += mail(round, "ann@example.com");
            }
            return sum;
        case "pay":
            for (long round = 0; round < calls; round++) {
                sum += pay(round, ACCOUNTS[(int)(round % ACCOUNTS.length)]);
            }
            return sum;
        case "record":
            for (long round = 0; round < calls; round++) {
                sum += Recorded.work(round, 64);
            }
            return sum;
        default:
            for (long round = 0; round < calls; round++) {
                sum += other(round, 64);
            }
            return sum;
        }
    }

    /** What a program must do to get the same from the JDK's flight recorder. */
    @jdk.jfr.StackTrace(false)
    static final class Recorded extends jdk.jfr.Event {
        private long round;
        private long size;

        static long work(long round, long size) {
            Recorded event = new Recorded();
            event.round = round;
            event.size = size;
            event.commit();
            return round ^ size;
        }
    }

    /** A hook at the start of this method moves its code. */
    static int offset() {
        return StackWalker.getInstance().walk(frames -> frames.findFirst().get().getByteCodeIndex());
    }

    static int otherOffset() {
        return StackWalker.getInstance().walk(frames -> frames.findFirst().get().getByteCodeIndex());
    }

    static double time(int count, long calls, LongConsumer task) throws InterruptedException {
        Thread[] threads = new Thread[count];
        long start = System.nanoTime();
        for (int thread = 0; thread < count; thread++) {
            threads[thread] = new Thread(() -> task.accept(calls));
            threads[thread].start();
        }
        for (Thread thread : threads) {
            thread.join();
        }
        return (double)(System.nanoTime() - start) / calls;
    }

    public static void main(String[] arguments) throws IOException, InterruptedException {
        java.util.Arrays.setAll(ACCOUNTS, position -> new Account());
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        System.out.println("ready");
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            String[] words = line.split(" ");
            if (line.equals("offsets")) {
                System.out.println(offset() + " " + otherOffset());
            } else if (line.equals("collect")) {
                System.gc();
                System.out.println("collected");
            } else {
                System.out.println(time(Integer.parseInt(words[1]), Long.parseLong(words[2]),
                                        calls -> total += repeat(words[0], calls)));
            }
        }
    }
}
