import java.io.BufferedReader;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;

/**
 * Prepares a mailing for each line on standard input, and writes its files to the spool folder. It names them
 * in the pipe "queue" there, from which another process starts the senders.
 *
 * <p>A line switches a fault on with "block-late" or "lose-one".
 */
public class FrontEnd {
    static final List<String> SUBSCRIBERS = List.of("ann", "bob", "cyd", "dan", "eve", "fay", "gus");
    static final int FILE_SIZE = 2;

    private final Path spool;
    private final PrintStream queue;

    FrontEnd(Path spool) throws IOException {
        this.spool = spool;
        queue = new PrintStream(new FileOutputStream(spool.resolve("queue").toFile()), true);
    }

    /** The blocklist is read only here, so whoever joins it later still gets this mailing. */
    static List<String> prepare() throws SQLException {
        List<String> recipients = new ArrayList<>();
        for (String name : SUBSCRIBERS) {
            if (!Blocklist.holds(name + "@example.com")) {
                recipients.add(name + "@example.com");
            }
        }
        return recipients;
    }

    List<Path> write(int mailing, List<String> recipients) throws IOException {
        List<Path> files = new ArrayList<>();
        for (int first = 0; first < recipients.size(); first += FILE_SIZE) {
            List<String> lines = new ArrayList<>(List.of(Integer.toString(mailing)));
            lines.addAll(recipients.subList(first, Math.min(first + FILE_SIZE, recipients.size())));
            files.add(Files.write(spool.resolve(mailing + "-" + files.size()), lines));
        }
        return files;
    }

    void release(int mailing, int recipients, List<Path> files) { files.forEach(queue::println); }

    /** A sender removes its file when it is done. */
    void await(int mailing, List<Path> files) throws InterruptedException {
        while (files.stream().anyMatch(Files::exists)) {
            Thread.sleep(1);
        }
    }

    void send(int mailing, String switches) throws Exception {
        // One subscriber after another leaves for a mailing, so that yesterday's list is no good.
        Blocklist.clear();
        Blocklist.add(SUBSCRIBERS.get(mailing % 4) + "@example.com");
        List<String> recipients = prepare();
        if (switches.contains("block-late")) {
            Blocklist.add("eve@example.com");
        }
        int written = recipients.size() - (switches.contains("lose-one") ? 1 : 0);
        List<Path> files = write(mailing, recipients.subList(0, written));
        release(mailing, recipients.size(), files);
        await(mailing, files);
    }

    public static void main(String[] arguments) throws Exception {
        FrontEnd frontEnd = new FrontEnd(Path.of(arguments[0]));
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        Blocklist.clear();
        System.out.println("ready");
        int mailing = 0;
        for (String line; (line = input.readLine()) != null;) {
            frontEnd.send(++mailing, line);
            System.out.println("mailing " + mailing + " is done");
        }
    }
}
